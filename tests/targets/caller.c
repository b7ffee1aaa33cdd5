/* A caller of the exported `step`, in plain C. device.cc gives it the runtime's calls. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

void* new_queue(void);
void* on_device(const void* data, size_t bytes);
void to_host(void* to, const void* from, size_t bytes);

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s (%s)\n", __LINE__, #condition, step_error()), exit(1)

static texpr_status sizes(int64_t v, int64_t b, int64_t t, size_t* bytes) {
  int64_t dims[step_num_dims];
  dims[step_dim_V] = v, dims[step_dim_B] = b, dims[step_dim_T] = t;
  return step_workspace_size(dims, bytes);
}

int main(void) {
  size_t bytes, more;
  step_model* model;
  EXPECT(sizes(-1, 2, 3, &bytes) == TEXPR_BAD_DIMS && strstr(step_error(), "V = -1"));
  EXPECT(sizes(4, 101, 3, &bytes) == TEXPR_BAD_DIMS && strstr(step_error(), "B <= 100"));
  EXPECT(sizes(4, 0, 3, &bytes) == TEXPR_BAD_DIMS);
  EXPECT(sizes(INT64_MAX, 2, 3, &bytes) == TEXPR_TOO_LARGE);
  EXPECT(sizes(LARGEST / 96 + 1, 2, 3, &bytes) == TEXPR_TOO_LARGE && strstr(step_error(), "table"));
  EXPECT(sizes(LARGEST / 96, 2, 3, &bytes) == TEXPR_OK);
  EXPECT(step_workspace_size(NULL, &bytes) == TEXPR_BAD_ARGUMENT);
  EXPECT(step_create(&model, NULL) == TEXPR_BAD_ARGUMENT && !model);
  EXPECT(step_create(&model, "absent") == TEXPR_BAD_WEIGHTS && step_destroy(model) == TEXPR_OK);
  EXPECT(step_create(&model, "weights.bin") == TEXPR_OK);

  int64_t dims[step_num_dims];
  dims[step_dim_V] = 4, dims[step_dim_B] = 2, dims[step_dim_T] = 3;
  step_shape shapes[step_num_outputs];
  EXPECT(step_output_shapes(dims, shapes) == TEXPR_OK);
  EXPECT(shapes[step_out_y].rank == 2 && shapes[step_out_y].extents[1] == 40 && shapes[step_out_y].bytes == 320);
  EXPECT(shapes[step_out_cache].bytes == 240 && shapes[step_out_tail].extents[0] == 1);
  EXPECT(sizes(4, 2, 3, &bytes) == TEXPR_OK && sizes(0, 2, 0, &more) == TEXPR_OK && more > bytes);

  static const float table[4 * 24], scale = 40;
  static uint16_t cache[3 * 40];
  const int32_t good[] = {3, 0}, bad[] = {3, 4};
  const int64_t at[] = {2, 0};
  void *queue = new_queue(), *state = on_device(cache, sizeof cache), *y = on_device(NULL, 400);
  char* workspace = (char*)on_device(NULL, more + 1) + 1;
  const void* inputs[] = {on_device(table, sizeof table), on_device(good, 8), state, on_device(at, 16),
                          on_device(&scale, 4)};
  void* outputs[] = {y, state, on_device(NULL, 1)};
#define RUN(size) step_run(model, queue, dims, inputs, outputs, workspace, size)
  EXPECT(!bytes || RUN(bytes - 1) == TEXPR_BAD_ARGUMENT);
  void* wrong[] = {NULL, (char*)y + ALIGNMENT / 2, (void*)inputs[step_in_table]};
  for (int i = 0; i < 3; ++i) {
    outputs[step_out_y] = wrong[i];
    EXPECT(RUN(bytes) == TEXPR_BAD_ARGUMENT);
  }
  outputs[step_out_y] = y, outputs[step_out_cache] = on_device(cache, sizeof cache);
  EXPECT(RUN(bytes) == TEXPR_BAD_ARGUMENT && strstr(step_error(), "in place"));
  outputs[step_out_cache] = state;

  /* A fault stays until it is checked, and no longer. */
  const void* good_ids = inputs[step_in_ids];
  inputs[step_in_ids] = on_device(bad, 8);
  EXPECT(RUN(bytes) == TEXPR_OK);
  inputs[step_in_ids] = good_ids;
  EXPECT(RUN(bytes) == TEXPR_OK);
  EXPECT(step_check(model, queue) == TEXPR_FAULT && strstr(step_error(), "whose size is V"));
  EXPECT(RUN(bytes) == TEXPR_OK && step_check(model, queue) == TEXPR_OK);
  to_host(cache, state, sizeof cache);
  EXPECT(cache[0] == 0x3c00 && cache[40] == 0 && cache[119] == 0x3c00); /* 40 times an even softmax is 1 */

  /* Every subscript of an empty tensor is bad, and must touch nothing. */
  dims[step_dim_T] = 0, inputs[step_in_cache] = outputs[step_out_cache] = NULL;
  EXPECT(RUN(more) == TEXPR_OK && step_check(model, queue) == TEXPR_FAULT);
  dims[step_dim_V] = 0, inputs[step_in_table] = NULL;
  EXPECT(RUN(more) == TEXPR_OK && step_check(model, queue) == TEXPR_FAULT);
  EXPECT(step_destroy(model) == TEXPR_OK);
  puts("done");
  return 0;
}
