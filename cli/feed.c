// Named input values, read from files or generated.
#include "feed.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "formats/npy.h"
#include "formats/npz.h"
#include "system.h"

void feed_add(Feed *feed, const char *name, tercel_value *value) {
  feed->entries = reallocate(feed->entries, feed->count + 1, sizeof *feed->entries);
  feed->entries[feed->count++] = (FeedEntry){text_of("%s", name), value, NULL};
}

bool feed_has(const Feed *feed, const char *name) {
  for (size_t i = 0; i < feed->count; i++) {
    if (strcmp(feed->entries[i].name, name) == 0) return true;
  }
  return false;
}

static const tercel_port *find_port(const tercel_session *session, const char *name) {
  const tercel_port *port = NULL;
  for (size_t i = 0; (port = tercel_session_input(session, i)); i++) {
    if (strcmp(tercel_port_name(port), name) == 0) break;
  }
  return port;
}

// numpy makes float64 unless told otherwise, and has no bfloat16.
static bool narrows_silently(tercel_type from, tercel_type to) {
  if (to == TERCEL_BFLOAT16) return from == TERCEL_FLOAT32 || from == TERCEL_FLOAT64;
  return to == TERCEL_FLOAT32 && from == TERCEL_FLOAT64;
}

// Takes `*value`, unless it fails.
static Failure add_loaded(Feed *feed, const tercel_session *session, const char *name, tercel_value **value) {
  if (feed_has(feed, name)) return text_of("input '%s' is given twice", name);
  const tercel_port *port = find_port(session, name);
  tercel_value *added = *value;
  if (port && tercel_value_kind(*value) == TERCEL_TENSOR &&
      narrows_silently(tercel_value_type(*value), tercel_port_type(port))) {
    TRY(convert_elements(*value, tercel_port_type(port), &added));
    tercel_value_release(*value);
  }
  feed_add(feed, name, added);
  *value = NULL;
  return NULL;
}

static Failure add_array(Feed *feed, const tercel_session *session, const char *name, const Npz *npz, size_t index) {
  tercel_value *value = NULL;
  Failure failure = npz_read(npz, index, &value);
  if (!failure) failure = add_loaded(feed, session, name, &value);
  tercel_value_release(value);
  return failure;
}

// Of two arrays with one name, numpy takes the later.
static Failure add_named_array(Feed *feed, const tercel_session *session, const char *name, const Npz *npz) {
  for (size_t i = npz->count; i-- > 0;)
    if (npz->count == 1 || strcmp(npz->members[i].name, name) == 0) return add_array(feed, session, name, npz, i);
  enum { SHOWN = 20 };
  Failure failure = text_of("the archive has no array named '%s'; it has%s", name, npz->count ? "" : " none");
  for (size_t i = 0; i < npz->count && i < SHOWN; i++) append(&failure, " '%s'", npz->members[i].name);
  if (npz->count > SHOWN) append(&failure, " and %zu more", npz->count - SHOWN);
  return failure;
}

static Failure add_arrays(Feed *feed, const tercel_session *session, const char *name, const Npz *npz) {
  if (name) return add_named_array(feed, session, name, npz);
  for (size_t i = 0; i < npz->count; i++) TRY(add_array(feed, session, npz->members[i].name, npz, i));
  return NULL;
}

static Failure load_archive(Feed *feed, const tercel_session *session, const char *name, ByteSpan file) {
  Npz npz;
  Failure failure = npz_list(file, &npz);
  if (!failure) failure = add_arrays(feed, session, name, &npz);
  npz_release(&npz);
  return failure;
}

static Failure load_single(Feed *feed, const tercel_session *session, const char *name, const char *path,
                           ByteSpan file) {
  if (!name && (!tercel_session_input(session, 0) || tercel_session_input(session, 1)))
    return text_of("say which input this is, with --input NAME=FILE");
  if (!name) name = tercel_port_name(tercel_session_input(session, 0));
  tercel_value *value = NULL;
  Failure failure = NULL;
  if (npy_recognize(file))
    failure = npy_parse(file, &value);
  else
    failure = about(ends_with(path, ".npy") ? "not a .npy file" : "not a .npy, .npz or .pb file",
                    checked(tercel_value_parse(file.data, file.size, find_port(session, name), &value)));
  if (!failure) failure = add_loaded(feed, session, name, &value);
  tercel_value_release(value);
  return failure;
}

// Names and paths may both hold equals signs, so the model's own names decide where the flag splits.
static const char *find_separator(const tercel_session *session, const char *flag) {
  const char *separator = NULL;
  const tercel_port *port = NULL;
  for (size_t i = 0; (port = tercel_session_input(session, i)); i++) {
    if (!starts_with(flag, tercel_port_name(port))) continue;
    const char *end = flag + strlen(tercel_port_name(port));
    if (*end == '=' && (!separator || end > separator)) separator = end;
  }
  return separator || system_is_file(flag) ? separator : strchr(flag, '=');
}

Failure feed_load(Feed *feed, const tercel_session *session, const char *flag) {
  const char *separator = find_separator(session, flag), *path = separator ? separator + 1 : flag;
  uint8_t *contents = NULL;
  size_t size = 0;
  TRY(read_file(path, &contents, &size));
  feed->paths = reallocate(feed->paths, feed->path_count + 1, sizeof *feed->paths);
  feed->paths[feed->path_count++] = path;
  ByteSpan file = {contents, size};
  char *name = separator ? text_of("%.*s", (int)(separator - flag), flag) : NULL;
  Failure failure =
      npz_recognize(file) ? load_archive(feed, session, name, file) : load_single(feed, session, name, path, file);
  free(name);
  free(contents);
  return about(path, failure);
}

Failure load_protobuf(const char *path, const tercel_port *port, tercel_value **value) {
  uint8_t *contents = NULL;
  size_t size = 0;
  TRY(read_file(path, &contents, &size));
  Failure failure = checked(tercel_value_parse(contents, size, port, value));
  free(contents);
  return about(path, failure);
}

typedef struct ValueRange {
  double low, high;
} ValueRange;

// Zeros would make the timing optimistic, and large integers would be invalid as indices.
static ValueRange plausible_range(const tercel_port *port, size_t count) {
  char *name = text_of("%s", tercel_port_name(port));
  for (char *letter = name; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
  bool is_mask = strstr(name, "mask"), is_token = strstr(name, "input_ids") || strstr(name, "tokens");
  free(name);
  ElementType type = element_type(tercel_port_type(port));
  if (is_mask || count == 1) return (ValueRange){1, 1};
  if (type.kind == 'f' || type.kind == 'c') return (ValueRange){-1, 1};
  return (ValueRange){0, type.kind != 'b' && (is_token || type.bits == 8) ? 99 : 1};
}

Failure feed_make_up(Feed *feed, const tercel_port *port, Shape shape) {
  const char *name = tercel_port_name(port);
  if (element_type(tercel_port_type(port)).bits < 8)
    return text_of("cannot make up values for input '%s'; give it with --input", name);
  tercel_value *value = NULL;
  TRY(about(name, checked(tercel_value_create(NULL, tercel_port_type(port), shape.rank, shape.sizes, &value))));
  size_t count = element_count(value);
  ValueRange range = plausible_range(port, count);
  uint64_t state = feed->count + 1;
  for (size_t i = 0; i < count; i++) {
    double fraction = i == 0 ? 1 : random_fraction(&state);
    element_set(value, i, range.low + (range.high - range.low) * fraction);
  }
  feed_add(feed, name, value);
  return NULL;
}

Failure feed_move_to_device(FeedEntry *entry, tercel_session *session) {
  tercel_value *host = entry->value, *device = NULL;
  TRY(about(entry->name, checked(tercel_value_create(session, tercel_value_type(host), tercel_value_rank(host),
                                                     tercel_value_shape(host), &device))));
  entry->value = device;
  Failure failure = checked(tercel_value_copy(device, host));
  tercel_value_release(host);
  return failure;
}

Failure feed_bind(const Feed *feed, tercel_context *context) {
  for (size_t i = 0; i < feed->count; i++) {
    const FeedEntry *entry = &feed->entries[i];
    TRY(checked(tercel_context_set_input(context, entry->name, entry->value)));
    if (entry->output) TRY(checked(tercel_context_set_output(context, entry->output, entry->value)));
  }
  return NULL;
}

void feed_release(Feed *feed) {
  for (size_t i = 0; i < feed->count; i++) {
    free(feed->entries[i].name);
    tercel_value_release(feed->entries[i].value);
  }
  free(feed->entries);
  free(feed->paths);
  *feed = (Feed){0};
}
