// A generator's own copy of a request, checked.
#ifndef TERCEL_GENERATE_REQUEST_H
#define TERCEL_GENERATE_REQUEST_H

#include <tercel.h>

#include "base/arena.h"

typedef struct Request {
  Arena *arena; // its own
  struct Request *next;
  int64_t id;
  tercel_request given;
  int64_t prompt_length;
  int64_t end;    // the length of the sequence at which it stops
  int64_t reused; // tokens of the prompt that a slot already held
} Request;

// Fails with ERROR_ARGUMENT on whatever could not be generated.
Request *request_create(const tercel_request *given, int64_t context_length, int64_t vocabulary);
bool request_is_greedy(const Request *request); // it needs none of the sampler's columns
bool request_stops_at(const Request *request, int32_t token);
// Fills in the sampler's columns for the token at this position. Without a request they are those of a greedy one.
void request_write_sampling(const Request *request, int64_t position, int32_t *row);

#endif
