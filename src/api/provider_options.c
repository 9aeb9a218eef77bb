// What the options of ONNX Runtime's CUDA, TensorRT and TensorRT RTX providers mean to Tercel, for every front end.
#include <stdlib.h>
#include <string.h>

#include "api/api.h"
#include "base/text.h"

typedef enum Use {
  USE_RENAMED,
  USE_AS_PRECISION, // if it is on
  USE_AS_LIMIT,     // unless it is 0, or -1 in a signed or an unsigned type
  USE_IF_OFF,       // otherwise the key stays, and is refused as unknown
  USE_NONE,
} Use;

typedef struct Rule {
  const char *key; // a final * stands for any ending
  Use use;
  const char *detail; // Tercel's key or precision, or why the option has no effect
} Rule;

static const char INTERNAL[] = "it steers machinery that Tercel does not have";
static const char NO_PROFILES[] = "every shape runs without a profile",
                  PROFILER[] = "`tercel profile` times each kernel";

// The precisions come first, from the widest on, since a rule's position is its rank.
static const Rule RULES[] = {
    {"use_tf32", USE_AS_PRECISION, "tf32"},
    {"trt_bf16_enable", USE_AS_PRECISION, "bf16"},
    {"trt_fp16_enable", USE_AS_PRECISION, "fp16"},
    {"device_id", USE_RENAMED, "device"},
    {"user_compute_stream", USE_RENAMED, "stream"},
    {"nv_runtime_cache_path", USE_RENAMED, "cache"},
    {"gpu_mem_limit", USE_AS_LIMIT, "memory_limit"},
    {"nv_weight_streaming_budget", USE_AS_LIMIT, "weight_budget"},
    {"gpu_external_*", USE_IF_OFF, NULL},
    {"trt_int8_*", USE_IF_OFF, NULL},
    {"trt_dla_*", USE_IF_OFF, NULL},
    {"has_user_compute_stream", USE_NONE, "user_compute_stream alone gives the stream"},
    {"enable_cuda_graph", USE_NONE, "runs are always replayed, and that does not show in their results"},
    {"nv_max_workspace_size", USE_NONE, "kernels take no workspace beyond the plan's memory"},
    {"nv_profile_min_shapes", USE_NONE, NO_PROFILES},
    {"nv_profile_opt_shapes", USE_NONE, NO_PROFILES},
    {"nv_profile_max_shapes", USE_NONE, NO_PROFILES},
    {"nv_op_types_to_exclude", USE_NONE, "only the plugin can leave nodes to another provider"},
    {"nv_dump_subgraphs", USE_NONE, "ep.context_enable writes each part as an engine"},
    {"nv_detailed_build_log", USE_NONE, "the log at level INFO lists the nodes that are left out"},
    {"nv_enable_profiling", USE_NONE, PROFILER},
    {"nv_profiling_output_file", USE_NONE, PROFILER},
    {"nv_multi_profile_enable", USE_NONE, NO_PROFILES},
    {"nv_max_shared_mem_size", USE_NONE, "the card's own limit holds"},
    {"nv_use_external_data_initializer", USE_NONE, "external data is read as it is needed"},
    {"nv_use_sync_gpu_allocator", USE_NONE, INTERNAL},
    {"nv_length_aux_stream_array", USE_NONE, INTERNAL},
    {"nv_multi_rotary_cache_concat_offset", USE_IF_OFF, NULL},
    {"nv_weight_stripped_engine_*", USE_IF_OFF, NULL},
    {"arena_extend_strategy", USE_NONE, INTERNAL},
    {"cudnn_*", USE_NONE, INTERNAL},
    {"default_memory_arena_cfg", USE_NONE, INTERNAL},
    {"do_copy_in_default_stream", USE_NONE, INTERNAL},
    {"enable_cpu_mem_arena", USE_NONE, INTERNAL},
    {"enable_skip_layer_norm_strict_mode", USE_NONE, INTERNAL},
    {"fuse_conv_bias", USE_NONE, INTERNAL},
    {"prefer_nhwc", USE_NONE, INTERNAL},
    {"sdpa_kernel", USE_NONE, INTERNAL},
    {"trt_*", USE_NONE, INTERNAL},
    {"tunable_op_*", USE_NONE, INTERNAL},
    {"use_arena", USE_NONE, INTERNAL},
    {"use_ep_level_unified_stream", USE_NONE, INTERNAL},
};

static bool is_off(const char *value) { return !*value || !strcmp(value, "0") || same_word(value, "false"); }

int tercel_option_translate(const char **key, const char **value) {
  if (!key || !*key || !value || !*value) return 0;
  for (int i = 0; i < COUNT_OF(RULES); i++) {
    const Rule *rule = &RULES[i];
    size_t length = strcspn(rule->key, "*");
    if (strncmp(*key, rule->key, length) != 0 || (!rule->key[length] && (*key)[length])) continue;
    bool is_default = rule->use != USE_RENAMED && is_off(*value);
    if (rule->use == USE_NONE || is_default || (rule->use == USE_AS_LIMIT && strtoull(*value, NULL, 10) >= INT64_MAX)) {
      *value = rule->use == USE_NONE ? rule->detail : "that value is Tercel's default";
      return 0;
    }
    if (rule->use == USE_IF_OFF) break;
    if (rule->use == USE_AS_PRECISION) *value = rule->detail;
    *key = rule->use == USE_AS_PRECISION ? "precision" : rule->detail;
    return i + 1;
  }
  return COUNT_OF(RULES) + 1;
}
