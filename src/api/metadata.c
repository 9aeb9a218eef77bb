// The public calls for what a session's model says about itself.
#include "api/api.h"
#include "runtime/session.h"

static const char *or_empty(const char *text) { return text ? text : ""; }

const char *tercel_session_model_text(const tercel_session *session, tercel_model_field field) {
  const OnnxModel *model = session->model;
  switch (field) {
  case TERCEL_MODEL_PRODUCER: return or_empty(model->producer);
  case TERCEL_MODEL_DOMAIN: return or_empty(model->domain);
  case TERCEL_MODEL_DESCRIPTION: return or_empty(model->description);
  case TERCEL_MODEL_GRAPH_NAME: return or_empty(model->graph->name);
  case TERCEL_MODEL_GRAPH_DESCRIPTION: return or_empty(model->graph_description);
  }
  return NULL;
}

int64_t tercel_session_model_version(const tercel_session *session) { return session->model->version; }

const char *tercel_session_metadata_key(const tercel_session *session, size_t index) {
  const OnnxModel *model = session->model;
  return index < (size_t)model->metadata.count ? or_empty(model->metadata.items[index].key) : NULL;
}

const char *tercel_session_metadata_value(const tercel_session *session, size_t index) {
  const OnnxModel *model = session->model;
  return index < (size_t)model->metadata.count ? or_empty(model->metadata.items[index].value) : NULL;
}
