// Declares a kernel's buffers and params, evaluates symbolic sizes, and emits dependent launch and split reductions.
#include "kernels/core/gen.h"

enum { SHORT_KERNEL_POINTS = 1 << 14, SHORT_MAP_POINTS = 1 << 19, SMALL_MAP_POINTS = 1 << 21 };

KirBuilder *gen_begin(Gen *gen, const char *name, int threads) {
  gen->k = kir_begin(gen->arena, gen->target, arena_printf(gen->arena, "%s", name), threads);
  gen->clock = k_variables(gen->k, KIR_I32, 1);
  return gen->k;
}

void gen_grid(Gen *gen, Dim x, Dim y, Dim z) {
  gen->launch.grid[0] = x;
  gen->launch.grid[1] = y;
  gen->launch.grid[2] = z;
}

static int declare_buffer(Gen *gen, int id, KirBuffer use) {
  KirKernel *kernel = kir_kernel(gen->k);
  for (int slot = 0; slot < gen->launch.buffers.count; slot++) {
    if (gen->launch.buffers.items[slot] != id) continue;
    kernel->buffers.items[slot].is_written |= use.is_written;
    return slot;
  }
  LIST_PUSH(gen->plan->arena, &gen->launch.buffers, id);
  LIST_PUSH(gen->plan->arena, &kernel->buffers, use);
  return gen->launch.buffers.count - 1;
}

static KirAddress element_address(Gen *gen, const Buffer *buffer, Val index, KirBuffer use) {
  if (buffer == gen->shared_buffer)
    return (KirAddress){KIR_SHARED, index, dtype_size(buffer->type), gen->shared_buffer_byte};
  return (KirAddress){declare_buffer(gen, buffer->id, use), index, dtype_size(buffer->type), 0};
}

KirAddress gen_element(Gen *gen, const Buffer *buffer, Val index) {
  return element_address(gen, buffer, index, (KirBuffer){.is_constant = buffer->kind == BUFFER_WEIGHT});
}

KirAddress gen_element_to_write(Gen *gen, const Buffer *buffer, Val index) {
  return element_address(gen, buffer, index, (KirBuffer){.is_written = true});
}

KirAddress gen_launch_word(Gen *gen, int launch_memory, Val index) {
  return (KirAddress){declare_buffer(gen, launch_memory, (KirBuffer){.is_written = true}), index, 4, 0};
}

int gen_tensor_map(Gen *gen, const Buffer *buffer, Dim offset, KirTensorMap code_part, LaunchMap launch_part) {
  // TMA rounds the elements of a float32 map to tf32. Where that was not asked for, they travel as plain words.
  code_part.type = buffer->type == DT_F32 && gen->plan->precision != PRECISION_TF32 ? DT_I32 : buffer->type;
  code_part.is_constant = buffer->kind == BUFFER_WEIGHT;
  launch_part.buffer = buffer->id;
  launch_part.offset_bytes = dim_times(offset, dtype_size(buffer->type));
  LIST_PUSH(gen->plan->arena, &kir_kernel(gen->k)->maps, code_part);
  LIST_PUSH(gen->plan->arena, &gen->launch.maps, launch_part);
  return gen->launch.maps.count - 1;
}

static Val shared_size(Gen *gen, KirType type, Dim dim) {
  KernelSet *set = gen->set;
  int place = 0;
  while (place < set->sizes.count &&
         !(dim_same(set->sizes.items[place].dim, dim) && set->sizes.items[place].type == type))
    place++;
  if (place == set->sizes.count) LIST_PUSH(gen->plan->arena, &set->sizes, (SharedSize){dim, type});
  const Val *known = table_get(&gen->shared_sizes, &place, sizeof place);
  if (known) return *known;
  int slot = declare_buffer(gen, LAUNCH_SIZES, (KirBuffer){.is_constant = true});
  Val size = k_load_at_start(gen->k, (KirAddress){slot, k_int(gen->k, place), sizeof(int64_t), 0}, type);
  table_put(gen->arena, &gen->shared_sizes, &place, sizeof place, arena_copy(gen->arena, &size, sizeof size));
  return size;
}

static Val param_of(Gen *gen, KirType type, Dim dim) {
  if (gen->set->shares_sizes && !dim_is_const(dim)) return shared_size(gen, type, dim);
  for (int i = 0; i < gen->params.count; i++)
    if (dim_same(gen->launch.params.items[i], dim) && k_type(gen->k, gen->params.items[i]) == type)
      return gen->params.items[i];
  Val param = k_param(gen->k, type);
  LIST_PUSH(gen->plan->arena, &gen->launch.params, dim);
  LIST_PUSH(gen->arena, &gen->params, param);
  return param;
}

Val gen_param(Gen *gen, int value) { return param_of(gen, KIR_I32, dim_const(value)); }
Val gen_launch_number(Gen *gen) { return gen_param(gen, gen->set->launches.count + 1); }

const IndexScope *scope_with(Gen *gen, const IndexScope *outer, Dim variable, Val value) {
  IndexScope scope = {outer, dim_as_atom(variable), value};
  return arena_copy(gen->arena, &scope, sizeof scope);
}

static Val evaluate_dim(Gen *gen, const IndexScope *scope, Dim dim, KirType type);

// The host works out the reciprocal of an open size. The product is then at most one too small.
static Val divide_by_size(Gen *gen, Val dividend, Dim size) {
  KirBuilder *k = gen->k;
  Val divisor = gen_size(gen, size);
  if (dim_is_const(size) || gen->target->is_portable || gen->set->shares_sizes)
    return k_binary(k, KIR_UDIV, dividend, divisor);
  Val quotient = k_binary(k, KIR_UMULHI, dividend, gen_size(gen, dim_div(dim_const(UINT32_MAX), size)));
  Val is_exact = k_binary(k, KIR_ULT, k_sub(k, dividend, k_mul(k, quotient, divisor)), divisor);
  return k_select(k, is_exact, quotient, k_plus(k, quotient, 1));
}

static Val evaluate_atom(Gen *gen, const IndexScope *scope, const DimAtom *atom, KirType type) {
  KirBuilder *k = gen->k;
  if (atom->kind == ATOM_INDEX) {
    while (scope && scope->variable != atom) scope = scope->outer;
    CHECK(scope);
    return type == KIR_I32 ? scope->value : k_convert(k, KIR_CONVERT, type, scope->value);
  }
  Val a = evaluate_dim(gen, scope, atom->a, type);
  Val b = evaluate_dim(gen, scope, atom->b, type);
  if (atom->kind != ATOM_DIV) return k_binary(k, atom->kind == ATOM_MIN ? KIR_MIN : KIR_MAX, a, b);
  if (atom->low >= 0 && type == KIR_I32 && !dim_has_index(atom->b)) return divide_by_size(gen, a, atom->b);
  if (atom->low >= 0) return k_binary(k, KIR_UDIV, a, b);
  // Rounding down, a / b is ~(~a / b) where a is negative.
  Val sign = k_with(k, KIR_SHR, a, type == KIR_I32 ? 31 : 63);
  return k_binary(k, KIR_XOR, k_binary(k, KIR_UDIV, k_binary(k, KIR_XOR, a, sign), b), sign);
}

static Val evaluate_term(Gen *gen, const IndexScope *scope, DimTerm term, KirType type) {
  Dim coefficient = dim_const(term.factor);
  Val value = 0;
  for (int i = 0; i < term.product->count; i++) {
    const DimAtom *atom = term.product->atoms[i];
    if (!atom->has_index) {
      coefficient = dim_mul(coefficient, dim_of_atom(atom));
      continue;
    }
    Val factor = evaluate_atom(gen, scope, atom, type);
    value = value ? k_mul(gen->k, value, factor) : factor;
  }
  return k_mul(gen->k, value, evaluate_dim(gen, scope, coefficient, type));
}

// Terms without an index are computed on the host and passed as params. The constant is added last, so that it can
// become the displacement of an address.
static Val evaluate_dim(Gen *gen, const IndexScope *scope, Dim dim, KirType type) {
  KirBuilder *k = gen->k;
  if (dim_is_const(dim)) return k_integer(k, type, dim.constant);
  if (!dim_has_index(dim)) return param_of(gen, type, dim);
  Dim sizes = dim_const(0);
  Val sum = k_integer(k, type, 0);
  for (int i = 0; i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    if (term.product->has_index)
      sum = k_add(k, sum, evaluate_term(gen, scope, term, type));
    else
      sizes = dim_add(sizes, dim_of_term(term));
  }
  sum = k_add(k, sum, evaluate_dim(gen, scope, sizes, type));
  return k_add(k, sum, k_integer(k, type, dim.constant));
}

Val gen_dim(Gen *gen, const IndexScope *scope, Dim dim) { return evaluate_dim(gen, scope, dim, KIR_I32); }
Val gen_wide_dim(Gen *gen, const IndexScope *scope, Dim dim) { return evaluate_dim(gen, scope, dim, KIR_I64); }

Val gen_below(Gen *gen, Val position, Dim limit, int64_t granule) {
  return granule && dim_proves_multiple(limit, granule) ? 0 : k_binary(gen->k, KIR_LT, position, gen_size(gen, limit));
}

void gen_unflatten(Gen *gen, Val position, int count, const Dim *extents, Val *coordinates) {
  KirBuilder *k = gen->k;
  for (int axis = count - 1; axis > 0; axis--) {
    Val extent = gen_size(gen, extents[axis]);
    Val quotient = divide_by_size(gen, position, extents[axis]);
    coordinates[axis] = k_sub(k, position, k_mul(k, quotient, extent));
    position = quotient;
  }
  if (count) coordinates[0] = position;
}

static double point_count(const Step *step) {
  double points = 1;
  for (int axis = 0; axis < step->body.axis_count; axis++) points *= (double)dim_hint(step->body.axes[axis].extent);
  return points;
}

// A short kernel leaves the next one too little time to form its clusters and prefetch its weights, so it triggers that
// launch before its own wait. After a longer kernel, groups that started so early would crowd onto the few free SMs.
static bool is_short_kernel(const Step *step) {
  return point_count(step) <= (step->kind == STEP_MAP ? SHORT_MAP_POINTS : SHORT_KERNEL_POINTS);
}

// A large map may read a few values in all its threads, such as the statistics of a norm.
static bool reads_once(const Step *step, const KirKernel *kernel) {
  if (step->kind == STEP_MAP) return !kernel->wants_cache && point_count(step) <= SMALL_MAP_POINTS;
  return step->kind == STEP_MATMUL || (step->kind == STEP_ATTENTION && step->attention.decodes);
}

KirKernel *gen_finish(Gen *gen) {
  gen_report_clock(gen);
  kir_kernel(gen->k)->reads_once = gen->target->is_portable && reads_once(gen->step, kir_kernel(gen->k));
  return kir_finish(gen->k);
}

// With dependent launch kernels overlap, so only a clock read inside the kernel can tell a profile when it started.
void gen_await_inputs(Gen *gen) {
  KirBuilder *k = gen->k;
  if (gen->target->has_dependent_launch) {
    bool is_early = is_short_kernel(gen->step);
    if (is_early) k_do(k, KIR_LAUNCH_TRIGGER);
    k_do(k, KIR_SCHEDULE_FENCE);
    k_do(k, KIR_LAUNCH_WAIT);
    if (!is_early) k_do(k, KIR_LAUNCH_TRIGGER);
  }
  if (!gen->target->is_portable) k_set(k, gen->clock, kir_emit(k, KIR_CLOCK, KIR_I32, 1, NO_OPERANDS, NO_ATTRIBUTES));
}

void gen_report_clock(Gen *gen) {
  KirBuilder *k = gen->k;
  if (gen->has_reported_clock || gen->target->is_portable) return;
  gen->has_reported_clock = true;
  Val place = k_binary(k, KIR_OR, k_binary(k, KIR_OR, k_thread(k), k_group(k, 0)), k_group(k, 1));
  Val clock = k_get(k, gen->clock);
  k_store(k, gen_launch_word(gen, LAUNCH_CLOCKS, gen_launch_number(gen)), 4, &clock, k_with(k, KIR_EQ, place, 0));
}

void gen_reserve_split_reduction(Gen *gen, Dim tiles, int64_t tile_bytes) {
  enum { MOST_SCRATCH_BYTES = 128 << 20 };
  // Far more tiles would not be worth splitting, and they must not take scratch memory without bound.
  int64_t most = MAX(4 * dim_hint(tiles), gen->target->sm_count);
  dim_prefer_le(tiles, dim_const(most));
  dim_decide_le(tiles, dim_const(MAX(most, MOST_SCRATCH_BYTES / MAX(tile_bytes, 1))));
  gen->set->scratch_bytes = dim_max(gen->set->scratch_bytes, dim_times(tiles, tile_bytes));
  gen->set->counter_bytes = dim_max(gen->set->counter_bytes, dim_times(tiles, 4));
}

static Val split_into_two_launches(Gen *gen) {
  gen->has_split_reduction = true;
  (gen->is_reduction_launch ? kir_drop_earlier : kir_drop_later)(gen->k);
  if (gen->is_reduction_launch) gen->launch.grid[1] = dim_const(1);
  KirKernel *kernel = kir_kernel(gen->k);
  if (gen->is_reduction_launch) kernel->name = arena_printf(gen->arena, "%s_join", kernel->name);
  return k_integer(gen->k, KIR_BOOL, true);
}

Val gen_arrives_last(Gen *gen, Val tile, int groups) {
  if (gen->target->lacks_fences) return split_into_two_launches(gen);
  KirBuilder *k = gen->k;
  KirAddress arrivals = k_shared_at(k_int(k, 0)), counter = gen_launch_word(gen, LAUNCH_COUNTERS, tile);
  k_do(k, KIR_BARRIER);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  k_do(k, KIR_FENCE);
  Val earlier = k_atomic(k, KIR_ATOMIC_ADD, counter, k_int(k, 1), 0);
  k_do(k, KIR_FENCE);
  k_store(k, arrivals, 4, &earlier, 0);
  k_store(k, counter, 4, (Val[]){k_int(k, 0)}, k_with(k, KIR_EQ, earlier, groups - 1));
  k_end(k);
  k_do(k, KIR_BARRIER);
  return k_with(k, KIR_EQ, k_load(k, arrivals, 4, 0), groups - 1);
}
