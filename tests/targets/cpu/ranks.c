/* Runs the exported `f` of one of two ranks, in plain C. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "f.h"

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm world = MPI_COMM_WORLD, self = MPI_COMM_SELF;
  int rank;
  MPI_Comm_rank(world, &rank);
  const float x[] = {1 + rank, 5 - 2 * rank};
  float y[4];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  f_model* model;
  size_t bytes;
  if (f_create(&model, NULL) || f_workspace_size(NULL, &bytes)) return 1;
  if (f_set_communicator(model, &self) != TEXPR_BAD_ARGUMENT || f_set_communicator(model, &world)) return 2;
  if (f_run(model, NULL, NULL, inputs, outputs, malloc(bytes), bytes)) return 3;
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  return MPI_Finalize();
}
