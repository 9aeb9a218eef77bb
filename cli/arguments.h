// The command line.
#ifndef TERCEL_CLI_ARGUMENTS_H
#define TERCEL_CLI_ARGUMENTS_H

#include "support.h"

typedef enum CommandBit {
  RUN = 1,
  TEST = 2,
  BENCH = 4,
  PROFILE = 8,
  INSPECT = 16,
  DEVICES = 32,
  COMPILE = 64
} CommandBit;

typedef struct Words {
  const char **items;
  size_t count;
} Words;

// Numbers that were not given are negative.
typedef struct Arguments {
  Words operands, inputs, shapes, ranges, sizes, types, providers;
  tercel_options *options;
  tercel_options *reference; // for the CPU in fp32, with the same weights
  const char *output, *output_dir, *io, *html, *trace, *op, *precision, *provider, *target;
  double runs, warmup, rate, threads, rtol, atol, relative_l2;
  bool check, json, code, quiet, weightless, portable, no_bias, causal, verbose, help;
} Arguments;

// `words` ends with NULL. The caller releases `arguments`, after a failure too.
Failure arguments_parse(CommandBit command, char **words, Arguments *arguments);
void arguments_release(Arguments *arguments);
void arguments_print_flags(CommandBit command);

#endif
