// The parts of the reports that docs/reports.md describes. Each writes the members of an open object.
#ifndef TERCEL_API_REPORT_REPORT_H
#define TERCEL_API_REPORT_REPORT_H

#include "base/json_writer.h"
#include "runtime/context/context.h"

typedef enum RunTopic { TOPIC_PLAN, TOPIC_PROFILE, TOPIC_CODE } RunTopic;

void report_model(Json *json, const OnnxModel *model, const Engine *engine); // `engine` may be NULL
void report_tensor_type(Json *json, const OnnxType *type);
void report_outputs(Json *json, const Session *session);
void report_engine(Json *json, const OnnxModel *model, const Engine *engine);
void report_loading(Json *json, const Session *session);
void report_run(Json *json, Context *context, RunTopic topic);

typedef struct Work {
  double flops, bytes;
} Work;

// The buffers of a step and its companions. Their work goes to the kernel that `is_charged`.
Work report_cost(Json *json, Step *const *steps, const int64_t *sizes, bool is_charged);
// Where the device's peak rates are known: the share of them that this work reached in this time.
void report_roofline(Json *json, const Device *device, const Plan *plan, const Step *step, Work work,
                     double microseconds);

// The type in which a GEMM, convolution or attention reads its first operand; DT_NONE for other steps.
static inline DType step_operand_type(const Step *step) {
  if (step->kind == STEP_ATTENTION) return step->attention.q.buffer->type;
  if (step->kind == STEP_CONV) return step->gemm.image.buffer->type;
  return step->kind == STEP_MATMUL ? step->gemm.a.buffer->type : DT_NONE;
}

typedef struct BufferSteps {
  const Step *writer, *first_user;
  int user_count;
} BufferSteps;

typedef struct Explainer {
  Arena *arena;
  const Plan *plan;
  BufferSteps *buffers; // for each of the plan's
} Explainer;

void explainer_init(Explainer *explainer, Arena *arena, const Plan *plan);
void report_notes(Json *json, const Explainer *explainer, const KernelInfo *kernel);

#endif
