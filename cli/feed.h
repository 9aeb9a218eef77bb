// Named input values, read from files or generated.
#ifndef TERCEL_CLI_FEED_H
#define TERCEL_CLI_FEED_H

#include "formats/element.h"

typedef struct FeedEntry {
  char *name;
  tercel_value *value;
  const char *output; // or NULL: the output that updates it in place
} FeedEntry;

typedef struct Feed {
  FeedEntry *entries;
  size_t count;
  const char **paths; // of the files that were read; they point into the flags
  size_t path_count;
} Feed;

void feed_add(Feed *feed, const char *name, tercel_value *value); // takes the value
bool feed_has(const Feed *feed, const char *name);
Failure feed_load(Feed *feed, const tercel_session *session, const char *flag); // "NAME=FILE" or "FILE"
Failure feed_make_up(Feed *feed, const tercel_port *port, Shape shape);
Failure feed_move_to_device(FeedEntry *entry, tercel_session *session);
Failure feed_bind(const Feed *feed, tercel_context *context);
void feed_release(Feed *feed);

// Reads a serialised ONNX value.
Failure load_protobuf(const char *path, const tercel_port *port, tercel_value **value);

#endif
