// Steps one warp through the code: control flow under lane masks, variables and shuffles.
#include <string.h>

#include "device/interpreter/machine.h"
#include "kir/ops.h"

LaneMask lanes_where(const Register *condition) {
  LaneMask mask = 0;
  EACH_LANE(lane) mask |= (condition->u32[lane] & 1U) << lane;
  return mask;
}

void require_all_lanes(const Warp *warp) {
  EACH_LANE_IN(lane, warp->lanes & ~warp->now.active)
  fault(warp, lane, "divergence: this thread skips an operation that its whole subgroup must reach");
}

static bool is_wide(KirType type) { return kir_type_bits(type) == 64; }

static void copy_register(Register *to, const Register *from, KirType type) {
  if (is_wide(type))
    *to = *from;
  else
    memcpy(to->u32, from->u32, sizeof to->u32);
}

static void fill(Register *to, KirType type, int64_t bits) {
  uint32_t word = type == KIR_BOOL ? 0U - (bits != 0) : (uint32_t)bits;
  if (is_wide(type))
    EACH_LANE(lane) to->i64[lane] = bits;
  else
    EACH_LANE(lane) to->u32[lane] = word;
}

static void set_variable(Warp *warp, const KirInstruction *in) {
  Var variable = in->attributes.variable;
  KirType type = warp->routine->kernel->variables.items[variable];
  Register *to = &warp->variables[variable];
  const Register *from = operand(warp, in, 0);
  if (warp->now.active == warp->lanes) {
    copy_register(to, from, type);
  } else if (is_wide(type)) {
    EACH_LANE_IN(lane, warp->now.active) to->u64[lane] = from->u64[lane];
  } else {
    EACH_LANE_IN(lane, warp->now.active) to->u32[lane] = from->u32[lane];
  }
}

static void shuffle(Warp *warp, const KirInstruction *in) {
  require_all_lanes(warp);
  int first_lane = thread_of(warp, warp->index, 0) % warp->routine->target->subgroup_size;
  if (warp->routine->target->subgroup_size == 1) fault(warp, WHOLE_WARP, "a shuffle on a target without subgroups");
  EACH_LANE_IN(lane, warp->lanes) {
    int source = in->op == KIR_SHUFFLE ? operand(warp, in, 1)->i32[lane] - first_lane : lane ^ in->attributes.lane_mask;
    if (source < 0 || source >= LANES || !(warp->lanes >> source & 1U))
      fault(warp, lane, "a shuffle from lane %d, which does not exist", source);
    result(warp, in, 0)->u32[lane] = operand(warp, in, 0)->u32[source];
  }
}

static void vote(Warp *warp, const KirInstruction *in) {
  require_all_lanes(warp);
  uint32_t any = 0;
  EACH_LANE_IN(lane, warp->lanes) any |= operand(warp, in, 0)->u32[lane];
  EACH_LANE_IN(lane, warp->lanes) result(warp, in, 0)->u32[lane] = any;
}

static int64_t integer_at(const Register *values, KirType type, int lane) {
  return type == KIR_I64 ? values->i64[lane] : values->i32[lane];
}

// Drops the lanes whose counter has reached the end.
static void test_loop(Warp *warp, const KirInstruction *loop) {
  const Register *counter = result(warp, loop, 0), *end = operand(warp, loop, 1);
  LaneMask inside = 0;
  EACH_LANE(lane)
  inside |= (LaneMask)(integer_at(counter, loop->type, lane) < integer_at(end, loop->type, lane)) << lane;
  warp->now.active &= inside;
}

static void advance_loop(Warp *warp, const KirInstruction *loop) {
  Register *counter = result(warp, loop, 0);
  const Register *steps = operand(warp, loop, 2);
  int64_t limit = loop->type == KIR_I64 ? INT64_MAX : INT32_MAX;
  EACH_LANE_IN(lane, warp->now.active) {
    int64_t value = integer_at(counter, loop->type, lane), step = integer_at(steps, loop->type, lane);
    if (step <= 0 || value > limit - step)
      fault(warp, lane, "an endless loop: the counter is %lld and the step %lld", (long long)value, (long long)step);
    if (loop->type == KIR_I64)
      counter->i64[lane] = value + step;
    else
      counter->i32[lane] = (int32_t)(value + step);
  }
  test_loop(warp, loop);
}

// With no lane left, a block is skipped up to its ELSE or END.
static void enter_block(Warp *warp, const KirInstruction *in) {
  WarpState *now = &warp->now;
  if (in->op == KIR_ELSE) {
    now->active = warp->frames[now->depth - 1].other;
  } else if (in->op == KIR_IF) {
    LaneMask chosen = lanes_where(operand(warp, in, 0));
    warp->frames[now->depth++] = (Frame){now->active, now->active & ~chosen};
    now->active &= chosen;
  } else {
    warp->frames[now->depth++] = (Frame){now->active, 0};
    copy_register(result(warp, in, 0), operand(warp, in, 0), in->type);
    test_loop(warp, in);
  }
  if (!now->active) now->pc = warp->routine->partner[now->pc] - 1;
}

static void end_block(Warp *warp) {
  WarpState *now = &warp->now;
  int opening = warp->routine->partner[now->pc];
  const KirInstruction *loop = &warp->routine->kernel->code.items[opening];
  if (loop->op == KIR_FOR) advance_loop(warp, loop);
  if (loop->op == KIR_FOR && now->active)
    now->pc = opening;
  else
    now->active = warp->frames[--now->depth].outer;
}

// Returns false if the warp must wait.
static bool execute(Warp *warp, const KirInstruction *in) {
  const Dispatch *dispatch = warp->machine->dispatch;
  const KirAttributes *attributes = &in->attributes;
  switch (in->op) {
  case KIR_CONST: fill(result(warp, in, 0), in->type, attributes->bits); break;
  case KIR_PARAM: fill(result(warp, in, 0), in->type, dispatch->params[attributes->param]); break;
  case KIR_THREAD: EACH_LANE(lane) result(warp, in, 0)->i32[lane] = thread_of(warp, warp->index, lane); break;
  case KIR_GROUP: fill(result(warp, in, 0), in->type, warp->group->position[attributes->axis]); break;
  case KIR_CLOCK: fill(result(warp, in, 0), in->type, dispatch->number); break;
  case KIR_GET:
    if (warp->routine->uses[KIR_WGMMA]) touch_variable(warp, attributes->variable);
    copy_register(result(warp, in, 0), &warp->variables[attributes->variable], in->type);
    break;
  case KIR_SET:
    if (warp->routine->uses[KIR_WGMMA]) touch_variable(warp, attributes->variable);
    set_variable(warp, in);
    break;
  case KIR_FOR:
  case KIR_IF:
  case KIR_ELSE: enter_block(warp, in); break;
  case KIR_END: end_block(warp); break;
  case KIR_LOAD: execute_load(warp, in); break;
  case KIR_STORE: execute_store(warp, in); break;
  case KIR_ATOMIC: execute_atomic(warp, in); break;
  case KIR_FENCE: global_fence(warp); break;
  case KIR_BARRIER:
  case KIR_NAMED_BARRIER: return execute_barrier(warp, in);
  case KIR_SUBGROUP_BARRIER:
    require_all_lanes(warp);
    warp_converge(warp);
    break;
  case KIR_SHUFFLE_XOR:
  case KIR_SHUFFLE: shuffle(warp, in); break;
  case KIR_ANY: vote(warp, in); break;
  case KIR_COPY_ASYNC: execute_copy(warp, in); break;
  case KIR_COPY_COMMIT: EACH_LANE_IN(lane, warp->now.active) warp->now.copy_groups[lane]++; break;
  case KIR_COPY_WAIT: execute_copy_wait(warp, in); break;
  case KIR_LDMATRIX: execute_ldmatrix(warp, in); break;
  case KIR_MMA: execute_mma(warp, in); break;
  case KIR_LAUNCH_WAIT:
    *known(warp, PLANE_LAUNCH_WAIT, 0) = 1;
    warp->machine->has_waited_for_launch = true;
    break;
  case KIR_MBARRIER_INIT: execute_mbarrier_init(warp, in); break;
  case KIR_MBARRIER_ARRIVE: execute_mbarrier_arrive(warp, in); break;
  case KIR_MBARRIER_WAIT: return execute_mbarrier_wait(warp, in);
  case KIR_ASYNC_FENCE: execute_async_fence(warp); break;
  case KIR_TMA_LOAD: execute_tma_load(warp, in); break;
  case KIR_WGMMA: return execute_wgmma(warp, in);
  case KIR_WGMMA_FENCE:
    require_all_lanes(warp);
    warp->now.wgmma_fences++;
    break;
  case KIR_WGMMA_COMMIT:
    require_all_lanes(warp);
    warp->now.wgmma_groups++;
    break;
  case KIR_WGMMA_WAIT: execute_wgmma_wait(warp, in); break;
  case KIR_SET_REGISTERS: return execute_set_registers(warp, in);
  case KIR_CLUSTER_ARRIVE: execute_cluster_arrive(warp, in); break;
  case KIR_CLUSTER_WAIT: return execute_cluster_wait(warp);
  case KIR_STORE_ASYNC: execute_store_async(warp, in); break;
  case KIR_SEND: execute_send(warp, in); break;
  case KIR_RECEIVE: return execute_receive(warp, in);
  case KIR_PREFETCH:
  case KIR_TMA_PREFETCH:
  case KIR_SCHEDULE_FENCE:
  case KIR_LAUNCH_TRIGGER: break; // these change only the timing
  default: in->op >= KIR_COOPMAT_FILL ? execute_coopmat(warp, in) : execute_arithmetic(warp, in);
  }
  return true;
}

bool warp_run(Warp *warp) {
  const KirKernel *kernel = warp->routine->kernel;
  bool was_waiting = warp->now.is_waiting, has_moved = false;
  while (warp->now.pc < kernel->code.count && execute(warp, &kernel->code.items[warp->now.pc])) {
    warp->now.pc++;
    has_moved = true;
  }
  return has_moved || warp->now.is_waiting != was_waiting;
}
