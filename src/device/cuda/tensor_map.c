// Encodes TMA descriptors (CUtensorMap), tiled or im2col, through the driver.
#include <stdio.h>

#include "device/cuda/device.h"

// A float32 map feeds tensor cores directly, and they would truncate it to TF32. With the TF32 element type, TMA rounds
// it to nearest.
static CudaEnum element_code(DType type) {
  if (type == DT_F32) return CUDA_MAP_TF32;
  int bytes = dtype_size(type);
  return bytes == 1   ? CUDA_MAP_8_BITS
         : bytes == 2 ? CUDA_MAP_16_BITS
         : bytes == 4 ? CUDA_MAP_32_BITS
                      : CUDA_MAP_64_BITS;
}

static CudaEnum swizzle_code(int bytes) {
  return bytes == 128  ? CUDA_MAP_SWIZZLE_128
         : bytes == 64 ? CUDA_MAP_SWIZZLE_64
         : bytes == 32 ? CUDA_MAP_SWIZZLE_32
                       : CUDA_MAP_NO_SWIZZLE;
}

static CudaResult encode(const CudaDevice *device, CudaTensorMap *encoded, const KirTensorMap *form,
                         const BoundMap *map) {
  uint64_t sizes[KIR_MAX_MAP_RANK], strides[KIR_MAX_MAP_RANK];
  uint32_t box[KIR_MAX_MAP_RANK], steps[KIR_MAX_MAP_RANK], rank = (uint32_t)form->rank;
  for (int axis = 0; axis < KIR_MAX_MAP_RANK; axis++) {
    sizes[axis] = (uint64_t)map->sizes[axis];
    strides[axis] = (uint64_t)map->stride_bytes[axis];
    box[axis] = (uint32_t)form->box[axis];
    steps[axis] = 1;
  }
  void *start = cuda_pointer(cuda_address(map->memory));
  CudaEnum type = element_code(form->type), swizzle = swizzle_code(form->swizzle_bytes);
  if (!form->is_im2col)
    return CUDA_TRY(device, cuTensorMapEncodeTiled, encoded, type, rank, start, sizes, strides + 1, box, steps,
                    CUDA_MAP_NO_INTERLEAVE, swizzle, CUDA_MAP_PROMOTE_128, CUDA_MAP_FILL_ZEROS);
  int lower[KIR_MAX_IM2COL_AXES], upper[KIR_MAX_IM2COL_AXES];
  for (int axis = 0; axis < kir_im2col_axes(form); axis++) {
    lower[axis] = (int)map->lower_corner[axis];
    upper[axis] = (int)map->upper_corner[axis];
    steps[axis + 1] = (uint32_t)map->traversal_stride[axis];
  }
  return CUDA_TRY(device, cuTensorMapEncodeIm2col, encoded, type, rank, start, sizes, strides + 1, lower, upper, box[0],
                  box[1], steps, CUDA_MAP_NO_INTERLEAVE, swizzle, CUDA_MAP_PROMOTE_128, CUDA_MAP_FILL_ZEROS);
}

void cuda_encode_map(const CudaDevice *device, CudaTensorMap *encoded, const BoundLaunch *launch, int map) {
  const KirTensorMap *form = &launch->kernel->maps.items[map];
  const BoundMap *bound = &launch->maps[map];
  CudaResult result = encode(device, encoded, form, bound);
  if (!result) return;
  char action[256], detail[512];
  snprintf(action, sizeof action, "encoding tensor map %d of kernel %s", map, launch->kernel->name);
  int length = snprintf(detail, sizeof detail, "address 0x%llx", cuda_address(bound->memory));
  for (int axis = 0; axis < form->rank; axis++)
    length += snprintf(detail + length, sizeof detail - (size_t)length, "; size %lld, stride %lld, box %d",
                       (long long)bound->sizes[axis], (long long)bound->stride_bytes[axis], form->box[axis]);
  cuda_check(&device->driver, result, action, detail);
}
