// Runs one launch of a kernel as a GPU would, and fails with ERROR_DEVICE on anything that a GPU leaves undefined.
#ifndef TERCEL_DEVICE_INTERPRETER_INTERPRETER_H
#define TERCEL_DEVICE_INTERPRETER_INTERPRETER_H

#include "kir/kir.h"
#include "target/named.h"

// Fills memory that nobody has written. It is a NaN in every float type.
enum { POISON_BYTE = 0xff };

typedef struct GlobalWrite {
  uint32_t launch; // 0 if nothing has written here
  uint32_t thread; // counted over the whole grid
  uint32_t epoch;
} GlobalWrite;

// A buffer in global memory.
typedef struct Region {
  const char *name;
  uint8_t *data;
  int64_t bytes;
  bool is_read_only;    // no kernel may write it
  bool is_unwritten;    // reading it is a fault until a kernel has written some of it
  uint32_t last_launch; // to write it
  int cell_shift;
  GlobalWrite *writes; // one for each 1 << cell_shift bytes, or NULL to let stores meet
} Region;

// Poisons the region and starts to record its writes in `writes`, which has room for region_cell_count items.
void region_track(Region *region, GlobalWrite *writes);
int64_t region_cell_count(const Region *region);
int64_t region_first_unwritten_byte(const Region *region); // or -1

// What a launch adds to a KirTensorMap.
typedef struct TensorView {
  Region *region;
  int64_t offset_bytes;
  int64_t sizes[KIR_MAX_MAP_RANK], stride_bytes[KIR_MAX_MAP_RANK];
  int64_t lower_corner[KIR_MAX_IM2COL_AXES], upper_corner[KIR_MAX_IM2COL_AXES], traversal_stride[KIR_MAX_IM2COL_AXES];
} TensorView;

typedef struct Routine Routine; // a kernel made ready to run; immutable

typedef struct Dispatch {
  const Routine *routine;
  int64_t grid[3];
  const TensorView *views;
  Region *const *buffers;
  const int64_t *params;
  uint32_t number; // not 0, and different for each launch that uses the same regions
  uint64_t seed;   // picks the order of groups and subgroups
} Dispatch;

// The kernel has passed kir_verify. It and the target must outlive the result.
const Routine *routine_prepare(Arena *arena, const KirKernel *kernel, const Target *target);
void interpret(const Dispatch *dispatch);

#endif
