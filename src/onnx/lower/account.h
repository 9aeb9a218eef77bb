// Checks a node and its lowering against the signature in the operator's row, so that no part of a node is ever
// ignored.
//
// A signature lists words: "inputs -> outputs : attributes". Inputs and outputs count by position.
//
//   name        implemented: if the node has it, the lowering must read it
//   ~name       may stay unread, because it has no effect on results wherever the lowering does not read it
//   !name       known and refused; so is whatever the signature leaves out
//   name*       this input or output, and all that follow
//   name=a|b    an attribute with only these strings or whole numbers; with just one, it may stay unread
//   name@..6    only up to opset 6; "@7.." is from opset 7 on
//
// A signature lists all that any schema defines. In an unchecked engine the rest is passed over, and opsets set no
// bounds.
#ifndef TERCEL_ONNX_LOWER_ACCOUNT_H
#define TERCEL_ONNX_LOWER_ACCOUNT_H

#include "onnx/lower/operators.h"

// Appends each reason why the row cannot take the node, and returns whether there is one. It needs no shapes. Outputs
// that nothing uses do not count; without a model, all are taken as used.
bool account_refuses(const Operator *row, const OnnxNode *node, const OnnxModel *model, Text *reasons);

// What a lowering or a host step has read of its node. Asking for what the signature lacks is an internal error.
typedef struct Account Account;

Account *account_open(Arena *arena, const Operator *row, const OnnxNode *node); // no row: nothing is checked
bool account_has_input(const Account *account, int index);
bool account_has_attribute(const Account *account, const char *name);
int account_read_input(Account *account, int index);                             // its value; fails if it is left out
const OnnxAttribute *account_read_attribute(Account *account, const char *name); // NULL if absent
// The position of a string attribute among the values in the signature; 0 if it is absent or empty.
int account_read_choice(Account *account, const char *name);
// Fails if the node has something that had to be read and was not.
void account_close(const Account *account);

#endif
