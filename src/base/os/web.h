// What WebAssembly takes from the JavaScript in web/src/.
#ifndef TERCEL_BASE_OS_WEB_H
#define TERCEL_BASE_OS_WEB_H

#ifdef __wasm__
#define WEB_IMPORT(module, name) __attribute__((import_module(#module), import_name(#name)))
#else
#define WEB_IMPORT(module, name)
#endif

#endif
