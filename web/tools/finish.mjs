// Usage: node finish.mjs WASM_OPT LINKED.wasm FINISHED.wasm
//
// Makes the linked module resumable where it may wait for the GPU, and small.
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { nameByLikeness } from './order.mjs';
import { splitStreams } from './split.mjs';
import { unfuse } from './unfuse.mjs';

const FEATURES = 'simd threads bulk-memory sign-ext nontrapping-float-to-int mutable-globals reference-types multivalue';
// Asyncify assumes that every call through a pointer may lead to a wait. Nothing in these folders of src/ does, and nor
// do these functions.
const NEVER_WAITING_FOLDERS = /^(shape|target|graph|passes|onnx|plan|kir|emit|kernels|device.cpu)\W/;
const NEVER_WAITING = /printf|^(__)?qsort|^(pool_run|lazy_file_keep|attempt_lowering|read_contents|decoder_recognize)$/;
const DEFINITION = /^(?!typedef)\w[^=;{]*?(\w+)\((?!\()[^;{()]*(?:\([^;{]*)?\) \{/gm;

const [optimizer, linked, finished] = process.argv.slice(2);
const source = new URL('../../src/', import.meta.url);

function binaryen(...words) {
  const features = FEATURES.split(' ').map((feature) => `--enable-${feature}`);
  return execFileSync(optimizer, [...features, ...words], { encoding: 'utf8' });
}

const optimize = (input, output, ...passes) => binaryen(input, '-o', output, '--enable-relaxed-simd', ...passes);

// A name that is defined both inside and outside those folders counts as one that may wait.
function neverWaitingNames() {
  const [inside, outside] = [new Set(), new Set()];
  for (const file of readdirSync(source, { recursive: true }).filter((name) => /\.[ch]$/.test(name))) {
    if (/^device.(cuda|vulkan|interpreter)/.test(file)) continue;
    for (const [, name] of readFileSync(new URL(file, source), 'utf8').matchAll(DEFINITION))
      (NEVER_WAITING_FOLDERS.test(file) ? inside : outside).add(name);
  }
  return [...optimize(linked, finished, '--print-function-map').matchAll(/^\d+:((\w+)\S*)$/gm)]
    .filter(([, , name]) => NEVER_WAITING.test(name) || (inside.has(name) && !outside.has(name)))
    .map(([, symbol]) => symbol);
}

const list = `${linked}.never-waiting`;
writeFileSync(list, neverWaitingNames().join());
const waits = ['--pass-arg=asyncify-imports@core.catch,webgpu.takeReply', `--pass-arg=asyncify-removelist@@${list}`];
const small = ['--low-memory-unused', '--zero-filled-memory', '--traps-never-happen', '-Oz', '--strip-debug', '--strip-producers', '--strip-target-features'];
optimize(linked, finished, '--asyncify', ...waits, ...small, '--gufa', '--flatten', '--rereloop', '-Oz', '--reorder-functions');
writeFileSync(finished, nameByLikeness(readFileSync(finished)));
optimize(finished, finished, '--reorder-functions-by-name', ...small, '--flatten', '--rereloop', '-Oz');
writeFileSync(finished, unfuse(readFileSync(finished)));
binaryen(finished, '--quiet'); // fails unless it is valid without relaxed SIMD
writeFileSync(finished, splitStreams(readFileSync(finished)));
