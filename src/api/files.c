// Output files: the check that keeps them off the inputs, and the call that writes one for a front end.
#include "base/os/files.h"
#include "api/api.h"
#include "runtime/session.h"

static void refuse_same(Arena *scratch, const char *output, const char *input) {
  if (os_is_same_file(scratch, output, input))
    fail(ERROR_ARGUMENT, "cannot write %s: that would replace the input %s", output, input);
}

void session_check_output(Arena *scratch, const Session *session, const char *path) {
  const PathList *sources = &session->file.model->sources;
  for (int i = 0; i < sources->count; i++) refuse_same(scratch, path, sources->items[i]);
}

typedef struct CheckOutputArguments {
  const char *path;
  const Session *session;
  size_t count;
  const char *const *inputs;
} CheckOutputArguments;

static void check_output(Arena *scratch, void *context) {
  const CheckOutputArguments *check = context;
  REQUIRE_ARGUMENT(check->path, "the path");
  if (check->session) session_check_output(scratch, check->session, check->path);
  for (size_t i = 0; i < check->count; i++) {
    REQUIRE_ARGUMENT(check->inputs && check->inputs[i], "an input's path");
    refuse_same(scratch, check->path, check->inputs[i]);
  }
}

tercel_error *tercel_check_output(const char *path, const tercel_session *session, size_t count,
                                  const char *const *inputs) {
  return api_call_with_scratch(check_output, &(CheckOutputArguments){path, session, count, inputs});
}

typedef struct WriteFileArguments {
  const char *path;
  size_t count;
  const void *const *pieces;
  const size_t *sizes;
} WriteFileArguments;

static void write_file(Arena *scratch, void *context) {
  const WriteFileArguments *contents = context;
  REQUIRE_ARGUMENT(contents->path, "the path");
  if (contents->count) REQUIRE_ARGUMENT(contents->pieces && contents->sizes, "the list of pieces or sizes");
  OsDraft *draft = os_draft_for_output(scratch, contents->path);
  uint64_t offset = 0;
  for (size_t i = 0; i < contents->count; offset += contents->sizes[i++]) {
    if (contents->sizes[i]) REQUIRE_ARGUMENT(contents->pieces[i], "a piece");
    os_draft_write(draft, offset, (Bytes){contents->pieces[i], contents->sizes[i]});
  }
  os_draft_commit(draft);
}

tercel_error *tercel_write_file(const char *path, size_t count, const void *const *pieces, const size_t *sizes) {
  return api_call_with_scratch(write_file, &(WriteFileArguments){path, count, pieces, sizes});
}
