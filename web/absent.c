// Stands in for the parts of src/ that the WebAssembly build leaves out.
#include "device/cuda/provider.h"
#include "device/dry/provider.h"
#include "device/vulkan/provider.h"
#include "engine/disk_cache.h"
#include "kernels/core/gen.h"
#include "kernels/gemm/loader/copy_quant.h"
#include "passes/pass.h"
#include "plan/planner.h"

static _Noreturn void absent(const char *what) { fail(ERROR_DEVICE, "the build for browsers has no %s", what); }

Device *cuda_open(DeviceRequest request) { (void)request, absent("CUDA"); }
Device *vulkan_open(DeviceRequest request) { (void)request, absent("Vulkan"); }
Device *dry_open(DeviceRequest request) { (void)request, absent("provider dry"); }
int cuda_device_count(void) { return 0; }
int vulkan_device_count(void) { return 0; }

// A browser keeps compiled shaders by itself.
DiskCache *disk_cache_open(Arena *arena, const char *folder, int64_t limit_bytes) {
  (void)arena, (void)folder, (void)limit_bytes;
  return NULL;
}

Bytes disk_cache_get(DiskCache *cache, Arena *arena, Digest key) {
  (void)cache, (void)arena, (void)key;
  return (Bytes){0};
}

void disk_cache_put(DiskCache *cache, Digest key, Bytes bytes) { (void)cache, (void)key, (void)bytes; }

// Only CUDA gets anything from these.
void plan_deal_to_lanes(Plan *plan, Arena *scratch) { (void)plan, (void)scratch; }
void use_block_scaled_matmuls(Graph *graph, Precision precision) { (void)graph, (void)precision; }
void generate_suppress(Gen *gen) { (void)gen, absent("CUDA"); }
void generate_box_pool(Gen *gen) { (void)gen, absent("CUDA"); }

// WebGPU does not multiply float8.
void use_float8_gemms(Graph *graph, const Target *target, Precision precision) {
  (void)graph, (void)target, (void)precision;
}

int split_exponent_for(const Planner *planner, const Node *gemm, const Node *weights) {
  (void)planner, (void)gemm, (void)weights;
  return 0;
}

Buffer *pack_split(Planner *planner, Node *columns, int exponent) {
  (void)planner, (void)columns, (void)exponent, absent("CUDA");
}

int quant_k_tile_bytes(const GemmProblem *problem, int columns) { (void)problem, (void)columns, absent("CUDA"); }

void quant_k_tile_copy(const GemmProblem *problem, AsyncCopies *copies, const TileOrigin *tile, int run, Val k_tile,
                       bool may_overrun, Val to) {
  (void)problem, (void)copies, (void)tile, (void)run, (void)k_tile, (void)may_overrun, (void)to, absent("CUDA");
}

void quant_k_tile_dequantize(QuantKTile *k_tile, Val step, Val *operands) {
  (void)k_tile, (void)step, (void)operands, absent("CUDA");
}

// A browser validates each shader by itself.
void kir_verify(const KirKernel *kernel, const Target *target) { (void)kernel, (void)target; }
