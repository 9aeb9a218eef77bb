// The features that no target in a browser has, as constants, so that the linker leaves out all code that needs them.
//
// `target->has_tma` becomes `target->is_cpu[NEVER]`, which C reads as `NEVER[target->is_cpu]`. No other form of a
// field's name is a constant under every operator. A variable or a field of another structure cannot have one of these
// names.
#ifndef TERCEL_TARGET_ABSENT_FEATURES_H
#define TERCEL_TARGET_ABSENT_FEATURES_H

static const int NEVER[2] = {0, 0}, ON_A_GPU[2] = {1, 0};
static const CoopmatShape NO_COOPMAT[2] = {{0}}, NO_COOPMATS[2][2] = {{{0}}};

#define mma_k is_cpu[NEVER]
#define has_bf16 is_cpu[NEVER]
#define has_cp_async is_cpu[NEVER]
#define has_block_scales is_cpu[NEVER]
#define has_dependent_launch is_cpu[NEVER]
#define has_mbarriers is_cpu[NEVER]
#define has_tma is_cpu[NEVER]
#define has_clusters is_cpu[NEVER]
#define has_wgmma is_cpu[NEVER]
#define is_specific is_cpu[NEVER]
#define has_fragments is_cpu[NEVER]
#define subgroup_coopmat is_cpu[NO_COOPMAT]
#define bf16_coopmat is_cpu[NO_COOPMAT]
#define int8_coopmat is_cpu[NO_COOPMAT]
#define e4m3_coopmat is_cpu[NO_COOPMAT]
#define e5m2_coopmat is_cpu[NO_COOPMAT]
#define workgroup_coopmat is_cpu[NO_COOPMATS]
#ifndef DESCRIBES_WEBGPU
#define is_portable is_cpu[ON_A_GPU]
#define lacks_fences is_cpu[ON_A_GPU]
#endif

#endif
