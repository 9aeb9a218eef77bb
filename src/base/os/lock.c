// Holds a lock across work that may fail.
#include "base/os/os.h"

void with_lock(OsMutex *lock, void (*body)(void *context), void *context) {
  Error error;
  os_lock(lock);
  bool succeeded = try_call(body, context, &error);
  os_unlock(lock);
  if (!succeeded) rethrow(&error);
}
