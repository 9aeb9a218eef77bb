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
// The buffers of a step and its companions. Their work goes to the kernel that `is_charged`.
void report_cost(Json *json, Step *const *steps, const int64_t *sizes, bool is_charged);

#endif
