// The table of provider options, for the plugin and the stand-in library.
#include "option_names.h"

typedef enum Use { USE_RENAMED, USE_AS_PRECISION, USE_AS_LIMIT, USE_BY_CALLER, USE_IF_OFF, USE_NONE } Use;

typedef struct Rule {
  const char *key; // a final * stands for any ending
  Use use;
  const char *detail; // Tercel's key or precision, or why the option has no effect
} Rule;

static const char INTERNAL[] = "it steers machinery that Tercel does not have";

static const Rule RULES[] = {
    {"provider", USE_BY_CALLER, NULL},
    {"device", USE_BY_CALLER, NULL},
    {"device_id", USE_BY_CALLER, NULL},
    {"stream", USE_BY_CALLER, NULL},
    {"has_user_compute_stream", USE_BY_CALLER, NULL},
    {"user_compute_stream", USE_BY_CALLER, NULL},
    {"nv_profile_opt_shapes", USE_BY_CALLER, NULL},
    {"shapes", USE_BY_CALLER, NULL},
    {"nv_op_types_to_exclude", USE_BY_CALLER, NULL},
    {"nv_runtime_cache_path", USE_RENAMED, "cache"},
    {"enable_cuda_graph", USE_NONE, "runs are always replayed, and that does not show in their results"},
    {"nv_max_workspace_size", USE_NONE, "kernels take no workspace beyond the plan's memory"},
    {"nv_profile_min_shapes", USE_NONE, "every shape runs without a profile"},
    {"nv_profile_max_shapes", USE_NONE, "every shape runs without a profile"},
    {"nv_dump_subgraphs", USE_NONE, "ep.context_enable writes each part as an engine"},
    {"nv_detailed_build_log", USE_NONE, "the log at level INFO lists the nodes that are left out"},
    {"nv_enable_profiling", USE_NONE, "`tercel profile` times each kernel"},
    {"nv_profiling_output_file", USE_NONE, "`tercel profile` times each kernel"},
    {"nv_weight_streaming_budget", USE_NONE, "weights stay on the device; option memory_budget caps them"},
    {"use_tf32", USE_AS_PRECISION, "tf32"},
    {"trt_bf16_enable", USE_AS_PRECISION, "bf16"},
    {"trt_fp16_enable", USE_AS_PRECISION, "fp16"},
    {"gpu_mem_limit", USE_AS_LIMIT, "memory_limit"},
    {"gpu_external_*", USE_IF_OFF, NULL},
    {"trt_int8_*", USE_IF_OFF, NULL},
    {"trt_dla_*", USE_IF_OFF, NULL},
    {"arena_extend_strategy", USE_NONE, INTERNAL},
    {"cudnn_*", USE_NONE, INTERNAL},
    {"do_copy_in_default_stream", USE_NONE, INTERNAL},
    {"enable_cpu_mem_arena", USE_NONE, INTERNAL},
    {"enable_skip_layer_norm_strict_mode", USE_NONE, INTERNAL},
    {"fuse_conv_bias", USE_NONE, INTERNAL},
    {"prefer_nhwc", USE_NONE, INTERNAL},
    {"sdpa_kernel", USE_NONE, INTERNAL},
    {"tunable_op_*", USE_NONE, INTERNAL},
    {"use_arena", USE_NONE, INTERNAL},
    {"use_ep_level_unified_stream", USE_NONE, INTERNAL},
    {"default_memory_arena_cfg", USE_NONE, INTERNAL},
    {"nv_multi_profile_enable", USE_NONE, INTERNAL},
    {"trt_*", USE_NONE, INTERNAL},
};

static Rule rule_for(const char *key) {
  for (size_t i = 0; i < sizeof RULES / sizeof *RULES; i++) {
    size_t length = strcspn(RULES[i].key, "*");
    if (!strncmp(key, RULES[i].key, length) && (RULES[i].key[length] || !key[length])) return RULES[i];
  }
  return (Rule){key, USE_RENAMED, key};
}

bool option_is_on(const char *value) { return value && *value && !strchr("0fF", *value); }

const char *option_apply(Task *task, tercel_options *options, const char *key, const char *value) {
  Rule rule = rule_for(key);
  if (rule.use == USE_RENAMED || (rule.use == USE_AS_LIMIT && strtoull(value, NULL, 10) < INT64_MAX))
    (void)TERCEL_CALL(task, tercel_options_set(options, rule.detail, value));
  if (rule.use == USE_AS_PRECISION && option_is_on(value))
    (void)TERCEL_CALL(task, tercel_options_set(options, "precision", rule.detail));
  if (rule.use == USE_IF_OFF && option_is_on(value))
    task_fail(task, ORT_NOT_IMPLEMENTED, "option %s is not supported", key);
  return rule.use == USE_NONE ? rule.detail : NULL;
}
