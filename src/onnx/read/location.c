// Keeps the files that a model names inside its folder.
#include "onnx/read/location.h"

#include <string.h>

#include "base/os/files.h"
#include "base/text.h"

static bool leaves_folder(const char *path) {
  if (!*path || *path == '/' || *path == '\\' || path[1] == ':') return true;
  for (const char *part = path; *part; part += strspn(part, "/\\")) {
    size_t length = strcspn(part, "/\\");
    if (length == 2 && !strncmp(part, "..", 2)) return true;
    part += length;
  }
  return false;
}

#ifdef _WIN32
#define SEPARATOR '\\'
#define REAL_PATH_ROOT "\\\\?\\GLOBALROOT" // a real path starts at a device, and opens only behind this
#else
#define SEPARATOR '/'
#define REAL_PATH_ROOT ""
#endif

// Both are real paths, and `folder` is the first `length` bytes of its text.
static bool is_under(const char *file, const char *folder, size_t length) {
  if (length && folder[length - 1] == SEPARATOR) length--;
  return !strncmp(file, folder, length) && file[length] == SEPARATOR;
}

static const char *folder_of(Arena *arena, const char *path) {
  size_t length = strlen(path);
  while (length && path[length - 1] != '/' && path[length - 1] != '\\') length--;
  return arena_printf(arena, "%.*s", (int)length, path);
}

typedef struct Probe {
  Arena *scratch;
  const char *path;
} Probe;

static void probe_path(void *probe) { os_real_path(((Probe *)probe)->scratch, ((Probe *)probe)->path); }

// Hugging Face's cache keeps a model in CACHE/models--NAME/snapshots/REVISION, as links to CACHE/models--NAME/blobs,
// which may link on to a store that the whole cache shares: CACHE/blobs, marked by a file.
static bool is_in_hub_cache(Arena *scratch, const char *folder, const char *file) {
  const char *name = arena_printf(scratch, "%csnapshots%c", SEPARATOR, SEPARATOR);
  for (const char *snapshots = strstr(folder, name); snapshots; snapshots = strstr(snapshots + 1, name)) {
    const char *repository = arena_printf(scratch, "%.*s", (int)(snapshots - folder), folder);
    const char *cache = folder_of(scratch, repository);
    if (!strstr(repository + strlen(cache), "s--")) continue;
    const char *own = arena_printf(scratch, "%s%cblobs", repository, SEPARATOR);
    const char *shared = arena_printf(scratch, "%sblobs", cache);
    if (is_under(file, own, strlen(own))) return true;
    Probe marker = {scratch, arena_printf(scratch, REAL_PATH_ROOT "%s%c.huggingface-shared-blobs", shared, SEPARATOR)};
    Error ignored;
    if (is_under(file, shared, strlen(shared)) && try_call(probe_path, &marker, &ignored)) return true;
  }
  return false;
}

// Where the model's file really is counts too, as it may be linked together with its data.
static bool link_leaves_folder(Arena *scratch, const char *model, const char *path) {
  const char *real = os_real_path(scratch, path);
  const char *folder = os_real_path(scratch, location_beside(scratch, model, "."));
  if (is_under(real, folder, strlen(folder)) || is_in_hub_cache(scratch, folder, real)) return false;
  if (!strcmp(folder_of(scratch, model), model)) return true; // a model in memory has a folder, but no file
  model = os_real_path(scratch, model);
  return !is_under(real, model, (size_t)(strrchr(model, SEPARATOR) - model));
}

static const char *without_leading_dots(const char *location) {
  while (location[0] == '.' && (location[1] == '/' || location[1] == '\\')) location += 2;
  return location;
}

bool location_is_same(const char *first, const char *second) {
  return !strcmp(without_leading_dots(first), without_leading_dots(second));
}

const char *location_beside(Arena *arena, const char *model, const char *location) {
  return arena_printf(arena, "%s%s", folder_of(arena, model), location);
}

const char *location_path(Arena *scratch, const char *model, const char *location) {
  if (leaves_folder(location)) fail(ERROR_MODEL, "'%s' is not inside the model's folder", location);
  const char *path = location_beside(scratch, model, location);
  if (link_leaves_folder(scratch, model, path))
    fail(ERROR_MODEL, "'%s' passes a link that leads out of the model's folder", location);
  return path;
}
