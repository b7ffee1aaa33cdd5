/* Runs the exported `f` once, in plain C. It reads the dims and each input's size and bytes, and writes the outputs. */
#include <stdio.h>
#include <stdlib.h>

#include "f.h"

#define CALL(status) \
  if (status) fprintf(stderr, "%s\n", f_error()), exit(1)

static void* take(size_t bytes) {
  void* data = malloc(bytes + 1);
  if (fread(data, 1, bytes, stdin) != bytes) exit(2);
  return data;
}

int main(void) {
  f_model* model;
  CALL(f_create(&model, "weights.bin"));
  const int64_t* dims = take(8 * f_num_dims);
  const void* inputs[f_num_inputs];
  for (int i = 0; i < f_num_inputs; ++i) inputs[i] = take(*(uint64_t*)take(8));
  f_shape shapes[f_num_outputs];
  void* outputs[f_num_outputs];
  size_t bytes;
  CALL(f_output_shapes(dims, shapes));
  CALL(f_workspace_size(dims, &bytes));
  for (int i = 0; i < f_num_outputs; ++i) outputs[i] = malloc(shapes[i].bytes);
  CALL(f_run(model, NULL, dims, inputs, outputs, malloc(bytes), bytes));
  CALL(f_check(model, NULL));
  for (int i = 0; i < f_num_outputs; ++i) fwrite(outputs[i], 1, shapes[i].bytes, stdout);
  return f_destroy(model);
}
