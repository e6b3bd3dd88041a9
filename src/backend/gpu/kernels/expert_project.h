#pragma once

// ops::ExpertProject: project_lanes.h's kernel for one token, with group_y as the route.

#include "backend/gpu/kernels/project_task.h"

struct ExpertProjectParams {
  ProjectParams each;  // for the first expert and the first route
  long choices_stride, bias_stride;
  int used, routes_of_input;
  int weight_rows, outputs;  // of each expert
};

#ifdef ON_GPU
#include "backend/gpu/kernels/project_lanes.h"

FUNCTION void expert_project(Thread t, ExpertProjectParams all, GROUP Shared& shared, DEVICE const bf16* x,
                             DEVICE const float* norm_weight, DEVICE const int* choices,
                             DEVICE const unsigned char* weight_0, DEVICE const unsigned char* weight_1,
                             DEVICE const bf16* lora_down, DEVICE const bf16* lora_b,
                             DEVICE const float* bias, DEVICE unsigned char* out) {
  const int route = t.group_y;
  const int expert = choices[route / all.used * all.choices_stride + route % all.used];
  Params p = all.each;
  p.part_0.first_row += expert * all.weight_rows;
  p.part_1.first_row += expert * all.weight_rows;
  // project() finds a row of B by the weight's, but here B is one matrix for both parts.
  const long first_of_b = long(expert) * all.outputs;
  DEVICE const bf16* lora_b_0 = lora_b + (first_of_b - p.part_0.first_row) * p.part_0.lora_stride;
  DEVICE const bf16* lora_b_1 =
      lora_b + (first_of_b + p.part_1.first_col - p.part_1.first_row) * p.part_0.lora_stride;
  project(t, p, shared, x + route / all.routes_of_input * p.x_stride, norm_weight, weight_0, weight_1,
          weight_1, lora_down + route * p.down_stride, lora_b_0, lora_b_1, lora_b_1,
          bias + expert * all.bias_stride, x, out + route * p.out_stride * 2);
}

#endif
