// TMA: tensor maps, with the limits of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col, and the loads that use them.
#include <string.h>

#include "device/interpreter/machine.h"

enum { MAX_BOX = 256, MAX_PIXELS = 1024, MAX_ROW_BYTES = MAX_BOX * 8 };

typedef struct MapCheck {
  const char *kernel;
  int map;
} MapCheck;

static void require_within(MapCheck check, const char *what, int64_t value, int64_t low, int64_t high, int multiple) {
  if (value < low || value > high || value % multiple)
    fail(ERROR_DEVICE, "kernel %s, tensor map %d: %s is %lld, but must be a multiple of %d from %lld to %lld",
         check.kernel, check.map, what, (long long)value, multiple, (long long)low, (long long)high);
}

static int row_bytes_of(const KirTensorMap *map) { return map->box[0] * dtype_size(map->type); }

// The spatial axes of an im2col map share 16 bits for each corner, and for the offsets in the window.
static int im2col_range(const KirTensorMap *map) { return 1 << 16 / kir_im2col_axes(map); }

static void check_im2col(MapCheck check, const KirTensorMap *map, const TensorView *view) {
  require_within(check, "the rank", map->rank, 3, KIR_MAX_MAP_RANK, 1);
  require_within(check, "the count of channels", map->box[0], 1, MAX_BOX, 1);
  require_within(check, "the count of pixels", map->box[1], 1, MAX_PIXELS, 1);
  int reach = im2col_range(map) / 2;
  for (int i = 0; i < kir_im2col_axes(map); i++) {
    require_within(check, "a lower corner", view->lower_corner[i], -reach, reach - 1, 1);
    require_within(check, "an upper corner", view->upper_corner[i], -reach, reach - 1, 1);
    require_within(check, "a traversal stride", view->traversal_stride[i], 1, 8, 1);
    require_within(check, "a side of the bounding box",
                   view->sizes[1 + i] + view->upper_corner[i] - view->lower_corner[i], 1, INT64_MAX, 1);
  }
}

void tensor_check_map(const KirKernel *kernel, int index, const TensorView *view) {
  const KirTensorMap *map = &kernel->maps.items[index];
  MapCheck check = {kernel->name, index};
  require_within(check, "the rank", map->rank, 1, KIR_MAX_MAP_RANK, 1);
  require_within(check, "the offset", view->offset_bytes + (int64_t)((uintptr_t)view->region->data % 16), 0, INT64_MAX,
                 16);
  for (int i = 0; i < map->rank; i++) {
    require_within(check, "a size", view->sizes[i], 1, INT64_C(1) << 32, 1);
    if (i) require_within(check, "a stride", view->stride_bytes[i], 0, (INT64_C(1) << 40) - 16, 16);
    if (!map->is_im2col) require_within(check, "a side of the box", map->box[i], 1, MAX_BOX, 1);
  }
  if (map->is_im2col) check_im2col(check, map, view);
  int span = map->swizzle_bytes;
  require_within(check, "a row of the box in bytes", row_bytes_of(map), 16, span ? span : MAX_ROW_BYTES, 16);
  if (map->is_constant && !view->region->is_read_only)
    fail(ERROR_DEVICE, "kernel %s, tensor map %d: %s is not constant", kernel->name, index, view->region->name);
}

// One thread's copy of one box, a row at a time.
typedef struct BoxCopy {
  const KirTensorMap *map;
  const TensorView *view;
  int tile, rows, row_bytes;
  int pitch; // A row that is shorter than the swizzle leaves the rest of its span alone, as was seen on Hopper.
  int64_t start[KIR_MAX_MAP_RANK], at[KIR_MAX_MAP_RANK];
  int64_t shift[KIR_MAX_MAP_RANK]; // the window's offsets
} BoxCopy;

static int64_t last_base(const TensorView *view, int side) {
  return view->sizes[1 + side] - 1 + view->upper_corner[side];
}

static void read_window(const Warp *warp, int lane, const KirInstruction *in, BoxCopy *transfer) {
  int sides = kir_im2col_axes(transfer->map);
  for (int side = 0; side < sides; side++) {
    int64_t base = transfer->start[1 + side], offset = operand(warp, in, in->operand_count - sides + side)->i32[lane];
    if (offset < 0 || offset >= im2col_range(transfer->map))
      fault(warp, lane, "a window offset of %lld", (long long)offset);
    if (base < transfer->view->lower_corner[side] || base > last_base(transfer->view, side))
      fault(warp, lane, "the first pixel's coordinate %lld lies outside the bounding box", (long long)base);
    transfer->shift[1 + side] = offset;
  }
}

static BoxCopy begin_transfer(const Warp *warp, int lane, const KirInstruction *in) {
  const KirTensorMap *map = &warp->routine->kernel->maps.items[in->attributes.tma.map];
  BoxCopy transfer = {.map = map, .view = &warp->machine->dispatch->views[in->attributes.tma.map], .rows = 1};
  transfer.tile = operand(warp, in, 0)->i32[lane];
  transfer.row_bytes = row_bytes_of(map);
  transfer.pitch = MAX(transfer.row_bytes, map->swizzle_bytes);
  for (int i = 0; i < map->rank; i++) transfer.start[i] = transfer.at[i] = operand(warp, in, 2 + i)->i32[lane];
  for (int i = 1; i < (map->is_im2col ? 2 : map->rank); i++) transfer.rows *= map->box[i];
  if (map->is_im2col) read_window(warp, lane, in, &transfer);
  global_require_launch_wait(warp, map->is_constant);
  shared_require_range(warp, lane, transfer.tile, transfer.rows * transfer.pitch, 128);
  if (transfer.start[0] * dtype_size(map->type) % 16)
    fault(warp, lane, "misaligned: a box starts at element %lld of its rows, which is no multiple of 16 bytes",
          (long long)transfer.start[0]);
  return transfer;
}

// An im2col copy walks the bounding box along x, then y and z, then on into the next image.
static void next_row(BoxCopy *transfer) {
  const TensorView *view = transfer->view;
  int64_t *at = transfer->at;
  if (transfer->map->is_im2col) {
    for (int side = 0; side < kir_im2col_axes(transfer->map); side++) {
      at[1 + side] += view->traversal_stride[side];
      if (at[1 + side] <= last_base(view, side)) return;
      at[1 + side] = view->lower_corner[side];
    }
    at[transfer->map->rank - 1]++;
    return;
  }
  for (int i = 1; i < transfer->map->rank; i++) {
    if (++at[i] < transfer->start[i] + transfer->map->box[i]) return;
    at[i] = transfer->start[i];
  }
}

// The part of a row that lies inside the tensor.
typedef struct RowSpan {
  int64_t global_byte;
  int row_byte, bytes;
} RowSpan;

static RowSpan clip_row(const BoxCopy *transfer) {
  const TensorView *view = transfer->view;
  int64_t size = dtype_size(transfer->map->type), start = transfer->start[0];
  int64_t from = MAX(start, 0), to = MIN(start + transfer->map->box[0], view->sizes[0]);
  if (from >= to) return (RowSpan){0};
  RowSpan span = {view->offset_bytes + from * size, (int)((from - start) * size), (int)((to - from) * size)};
  for (int i = 1; i < transfer->map->rank; i++) {
    int64_t coordinate = transfer->at[i] + transfer->shift[i];
    if (coordinate < 0 || coordinate >= view->sizes[i]) return (RowSpan){0};
    span.global_byte += coordinate * view->stride_bytes[i];
  }
  return span;
}

static int vector_byte(const BoxCopy *transfer, int row, int byte) {
  return swizzled(transfer->tile + row * transfer->pitch + byte, transfer->map->swizzle_bytes);
}

// As the hardware does with a float32 map, which is encoded as TFLOAT32.
static void round_to_tf32(uint8_t *data, int bytes) {
  for (int byte = 0; byte < bytes; byte += 4) {
    uint32_t word;
    memcpy(&word, data + byte, sizeof word);
    word = (word & 0x7fffffffU) > 0x7f800000U ? 0x7fffe000U : (word + 0xfffU + (word >> 13 & 1U)) & ~0x1fffU;
    memcpy(data + byte, &word, sizeof word);
  }
}

static void load_box(Warp *warp, int lane, const KirInstruction *in, Group *group) {
  BoxCopy transfer = begin_transfer(warp, lane, in);
  Mbarrier *mbarrier = find_mbarrier(warp, lane, group, operand(warp, in, 1)->i32[lane]);
  Stamp stamp = mbarrier_count_bytes(warp, lane, mbarrier, transfer.rows * transfer.row_bytes);
  for (int row = 0; row < transfer.rows; row++, next_row(&transfer)) {
    uint8_t data[MAX_ROW_BYTES];
    memset(data, 0, (size_t)transfer.row_bytes);
    RowSpan span = clip_row(&transfer);
    if (span.bytes)
      global_read(warp, lane, transfer.view->region, span.global_byte, data + span.row_byte, span.bytes, GLOBAL_PLAIN);
    if (transfer.map->type == DT_F32) round_to_tf32(data, transfer.row_bytes);
    for (int byte = 0; byte < transfer.row_bytes; byte += 16)
      shared_write(warp, lane, group, vector_byte(&transfer, row, byte), data + byte, 16, stamp);
  }
}

void execute_tma_load(Warp *warp, const KirInstruction *in) {
  int64_t ranks = in->attributes.tma.multicast_mask;
  EACH_LANE_IN(lane, warp->now.active) {
    if (!ranks) load_box(warp, lane, in, warp->group);
    for (int rank = 0; ranks >> rank; rank++)
      if (ranks >> rank & 1) load_box(warp, lane, in, reach_group(warp, lane, rank));
  }
}
