// What makes each run's random numbers differ: see onnx/ops/random.c.
#include "onnx/lower/operators.h"
#include "runtime/host_ops/host.h"

static void run_draw(HostCall *call) {
  int64_t *draw = host_result(call, 0, (TensorType){.element = DT_I64, .rank = 1, .sizes = {2}}, 0)->data;
  draw[0] = atomic_fetch_add_explicit(&call->context->session->draws, 1, memory_order_relaxed);
  const Settings *settings = &call->context->session->settings;
  draw[1] = settings->has_seed ? settings->seed : os_now_ns();
}

const HostOperator draw_steps[] = {
    {"Draw", INTERNAL_DOMAIN, run_draw},
    {0},
};
