// OrtGetApiBase and the tables of functions that it leads to.
#include "capi.h"

// Programs built against later headers read past the tables that this build knows, so spare slots follow each.
enum { SPARE_SLOTS = 512, NEWEST_VERSION = ORT_API_VERSION > 40 ? ORT_API_VERSION : 40 };
typedef void (*AnyFunction)(void);

// The caller removes the arguments on every 64-bit platform, so one function can stand in slots of any signature.
static OrtStatus *succeed(void) { return NULL; }

static OrtStatus *refuse(const char *name) {
  Task task = NEW_TASK;
  task_fail(&task, ORT_NOT_IMPLEMENTED, "%s is not implemented by the stand-in for ONNX Runtime", name);
  return task_finish(&task);
}

static OrtStatus *refuse_newer(void) { return refuse("a function that is newer than this library's headers"); }

#define DEFINE_REFUSAL(table, name)                                                                                    \
  static OrtStatus *refuse_##table##_##name(void) { return refuse(#table "::" #name); }
#define SLOT_SERVED(table, name) .name = ort_##name,
#define SLOT_EMPTY(table, name) .name = (SLOT_TYPE(table, name))(AnyFunction)succeed,
#define SLOT_REFUSING(table, name) .name = (SLOT_TYPE(table, name))(AnyFunction)refuse_##table##_##name,
#define ONE(table, name) 1,
#define TIMES_8(item) item, item, item, item, item, item, item, item
#define DEFINE_TABLE(table)                                                                                            \
  FUNCTIONS_##table(OMIT, OMIT, DEFINE_REFUSAL, OMIT) _Static_assert(                                                  \
      sizeof((char[]){FUNCTIONS_##table(ONE, ONE, ONE, ONE)}) * sizeof(AnyFunction) == sizeof(table),                  \
      "functions.cmake has missed a member of " #table);                                                               \
  static const struct {                                                                                                \
    table known;                                                                                                       \
    OrtStatus *(*spare[SPARE_SLOTS])(void);                                                                            \
  } TABLE_##table = {{FUNCTIONS_##table(SLOT_SERVED, SLOT_EMPTY, SLOT_REFUSING, SLOT_EMPTY)},                          \
                     {TIMES_8(TIMES_8(TIMES_8(refuse_newer)))}}

DEFINE_TABLE(OrtApi);
DEFINE_TABLE(OrtModelEditorApi);
DEFINE_TABLE(OrtCompileApi);
DEFINE_TABLE(OrtInteropApi);
DEFINE_TABLE(OrtEpApi);

const OrtApi *api_table(void) { return &TABLE_OrtApi.known; }
const OrtModelEditorApi *ort_GetModelEditorApi(void) { return &TABLE_OrtModelEditorApi.known; }
const OrtCompileApi *ort_GetCompileApi(void) { return &TABLE_OrtCompileApi.known; }
const OrtInteropApi *ort_GetInteropApi(void) { return &TABLE_OrtInteropApi.known; }
const OrtEpApi *ort_GetEpApi(void) { return &TABLE_OrtEpApi.known; }
const char *ort_GetBuildInfoString(void) { return "ORT Build Info: Tercel " TERCEL_VERSION; }

static const OrtApi *table_for(uint32_t version) { return version && version <= NEWEST_VERSION ? api_table() : NULL; }
static const char *release_name(void) { return "1.31.1"; }

EXPORTED const OrtApiBase *OrtGetApiBase(void) {
  static const OrtApiBase BASE = {table_for, release_name};
  return &BASE;
}
