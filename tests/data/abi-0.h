/* The released interface of major version 0. tercel.h must stay compatible with every line; each release appends its
 * additions. */
#include <tercel.h>

typedef int (*tercel_progress)(void *user, const char *stage, int64_t done, int64_t total);
typedef int32_t tercel_type;
typedef tercel_value *(*tercel_allocator)(void *user, size_t output, tercel_type type, int rank, const int64_t *shape);
typedef const char *(*tercel_operator)(void *user, tercel_call *call);
const char *tercel_version(void);
tercel_code tercel_error_code(const tercel_error *error);
const char *tercel_error_message(const tercel_error *error);
void tercel_error_release(tercel_error *error);
tercel_error *tercel_options_create(tercel_options **options);
tercel_error *tercel_options_set(tercel_options *options, const char *key, const char *value);
tercel_error *tercel_options_add_file(tercel_options *options, const char *location, const void *bytes, size_t size);
void tercel_options_release(tercel_options *options);
tercel_error *tercel_options_set_progress(tercel_options *options, tercel_progress report, void *user);
const char *tercel_type_name(tercel_type type);
tercel_error *tercel_session_open(const char *path, const tercel_options *options, tercel_session **session);
tercel_error *tercel_session_open_memory(const void *bytes, size_t size, const tercel_options *options,
                                         tercel_session **session);
tercel_error *tercel_check_location(const char *model, const char *location);
void tercel_session_release(tercel_session *session);
void tercel_session_settle(tercel_session *session);
const char *tercel_session_provider(const tercel_session *session);
const tercel_port *tercel_session_input(const tercel_session *session, size_t index);
const tercel_port *tercel_session_output(const tercel_session *session, size_t index);
const char *tercel_port_name(const tercel_port *port);
tercel_type tercel_port_type(const tercel_port *port);
int tercel_port_rank(const tercel_port *port);
int64_t tercel_port_size(const tercel_port *port, int axis);
const char *tercel_port_symbol(const tercel_port *port, int axis);
tercel_kind tercel_port_kind(const tercel_port *port);
int tercel_port_is_optional(const tercel_port *port);
tercel_error *tercel_value_create(tercel_session *device, tercel_type type, int rank, const int64_t *shape,
                                  tercel_value **value);
tercel_error *tercel_value_wrap(tercel_session *device, tercel_type type, int rank, const int64_t *shape, void *data,
                                tercel_value **value);
tercel_error *tercel_value_create_growing(tercel_value *storage, int axis, tercel_value **value);
tercel_error *tercel_value_set_length(tercel_value *value, int64_t length);
tercel_error *tercel_value_parse(const void *bytes, size_t size, const tercel_port *port, tercel_value **value);
tercel_error *tercel_value_copy(tercel_value *to, const tercel_value *from);
void tercel_value_release(tercel_value *value);
tercel_type tercel_value_type(const tercel_value *value);
int tercel_value_rank(const tercel_value *value);
const int64_t *tercel_value_shape(const tercel_value *value);
size_t tercel_value_bytes(const tercel_value *value);
void *tercel_value_data(const tercel_value *value);
const char *tercel_value_provider(const tercel_value *value, int *device);
tercel_error *tercel_value_set_string(tercel_value *value, size_t index, const char *text, size_t size);
const char *tercel_value_string(const tercel_value *value, size_t index, size_t *size);
tercel_error *tercel_value_create_sequence(tercel_type type, size_t count, tercel_value *const *items,
                                           tercel_value **value);
tercel_kind tercel_value_kind(const tercel_value *value);
const tercel_value *tercel_value_item(const tercel_value *value, size_t index);
tercel_error *tercel_compile(const char *model, const tercel_options *options, const char *engine);
tercel_error *tercel_options_add_weight(tercel_options *options, const char *name, tercel_value *value);
tercel_error *tercel_session_set_weights(tercel_session *session, size_t count, const char *const *names,
                                         tercel_value *const *values);
tercel_error *tercel_context_create(tercel_session *session, const tercel_options *options, tercel_context **context);
void tercel_context_release(tercel_context *context);
tercel_error *tercel_context_set_input(tercel_context *context, const char *name, tercel_value *value);
tercel_error *tercel_context_set_output(tercel_context *context, const char *name, tercel_value *value);
void tercel_context_set_allocator(tercel_context *context, tercel_allocator allocate, void *user);
tercel_error *tercel_context_run(tercel_context *context);
tercel_error *tercel_context_start(tercel_context *context);
tercel_error *tercel_context_wait(tercel_context *context);
void tercel_context_set_cancelled(tercel_context *context, int is_cancelled);
void tercel_context_set_progress(tercel_context *context, tercel_progress report, void *user);
tercel_error *tercel_context_warm_up(tercel_context *context, const tercel_options *options);
void tercel_context_trim(tercel_context *context);
const tercel_value *tercel_context_output(const tercel_context *context, size_t index);
tercel_value *tercel_context_take_output(tercel_context *context, size_t index);
int tercel_has_operator(const char *domain, const char *name);
tercel_error *tercel_options_add_operator(tercel_options *options, const char *domain, const char *name,
                                          tercel_operator run, void *user);
const tercel_value *tercel_call_input(const tercel_call *call, size_t index);
const tercel_value *tercel_call_attribute(const tercel_call *call, const char *name);
void tercel_call_set_output(tercel_call *call, size_t index, tercel_value *value);
tercel_error *tercel_report_devices(char **json);
tercel_error *tercel_report_model(const char *path, char **json);
tercel_error *tercel_report_context(tercel_context *context, const char *topic, char **json);
void tercel_report_release(char *json);

#define KEEPS(name, value) _Static_assert(name == (value), #name)
KEEPS(TERCEL_ERROR_ARGUMENT, 1);
KEEPS(TERCEL_ERROR_FILE, 2);
KEEPS(TERCEL_ERROR_MODEL, 3);
KEEPS(TERCEL_ERROR_UNSUPPORTED, 4);
KEEPS(TERCEL_ERROR_DEVICE, 5);
KEEPS(TERCEL_ERROR_MEMORY, 6);
KEEPS(TERCEL_ERROR_INTERNAL, 7);
KEEPS(TERCEL_ERROR_CANCELLED, 8);
KEEPS(TERCEL_FLOAT32, 1);
KEEPS(TERCEL_UINT8, 2);
KEEPS(TERCEL_INT8, 3);
KEEPS(TERCEL_UINT16, 4);
KEEPS(TERCEL_INT16, 5);
KEEPS(TERCEL_INT32, 6);
KEEPS(TERCEL_INT64, 7);
KEEPS(TERCEL_STRING, 8);
KEEPS(TERCEL_BOOL, 9);
KEEPS(TERCEL_FLOAT16, 10);
KEEPS(TERCEL_FLOAT64, 11);
KEEPS(TERCEL_UINT32, 12);
KEEPS(TERCEL_UINT64, 13);
KEEPS(TERCEL_BFLOAT16, 16);
KEEPS(TERCEL_TENSOR, 0);
KEEPS(TERCEL_SEQUENCE, 1);
KEEPS(TERCEL_ABSENT, 2);
