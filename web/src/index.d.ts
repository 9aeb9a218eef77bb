// The project's own WebGPU types where it has them, so that this file needs none.
type Global<Name extends string, Otherwise> = typeof globalThis extends Record<Name, { prototype: infer T }>
  ? T
  : Otherwise;
type GpuAdapter = Global<'GPUAdapter', unknown>;
type GpuDevice = Global<'GPUDevice', unknown>;
type Float16Data = Uint16Array | Global<'Float16Array', never>;
type Numeric = Exclude<Tensor.Type, 'string'>;
type Packed = 'bfloat16' | `float${4 | 6 | 8}_${string}` | `${'int' | 'uint'}${2 | 4}`;
type FileSource = string | URL | Blob | Uint8Array | ArrayBufferLike;

export declare namespace Tensor {
  interface DataTypeMap {
    float32: Float32Array;
    /** A Float16Array where the engine has one, and otherwise the bits in a Uint16Array. It takes either. */
    float16: Float16Data;
    float64: Float64Array;
    int8: Int8Array;
    uint8: Uint8Array;
    int16: Int16Array;
    uint16: Uint16Array;
    int32: Int32Array;
    uint32: Uint32Array;
    int64: BigInt64Array;
    uint64: BigUint64Array;
    bool: Uint8Array;
    string: string[];
    /** This and the types below hold the elements' bits. Narrow ones share bytes, the first in the low bits. */
    bfloat16: Uint16Array;
    float8_e4m3fn: Uint8Array;
    float8_e4m3fnuz: Uint8Array;
    float8_e5m2: Uint8Array;
    float8_e5m2fnuz: Uint8Array;
    float8_e8m0fnu: Uint8Array;
    float6_e2m3fn: Uint8Array;
    float6_e3m2fn: Uint8Array;
    float4_e2m1fn: Uint8Array;
    int4: Uint8Array;
    uint4: Uint8Array;
    int2: Uint8Array;
    uint2: Uint8Array;
  }
  type Type = keyof DataTypeMap;
  type DataType = DataTypeMap[Type];
  type DataLocation = 'none' | 'cpu' | 'gpu-buffer';
  type GpuBufferType = Global<'GPUBuffer', { readonly size: number; readonly mapState: string }>;
}

export interface TypedTensor<T extends Tensor.Type> {
  readonly type: T;
  readonly dims: readonly number[];
  readonly size: number;
  readonly location: Tensor.DataLocation;
  /** Throws if the data is only on the GPU. */
  readonly data: Tensor.DataTypeMap[T];
  /** The elements, if they are on the CPU. Unlike `data`, this survives postMessage. */
  readonly cpuData?: Tensor.DataTypeMap[T];
  /** Throws unless the tensor has a buffer. Runs use it only while the location is 'gpu-buffer'. */
  readonly gpuBuffer: Tensor.GpuBufferType;
  /** Downloads the data if it is on the GPU, and the location becomes 'cpu'. With `releaseData`, the buffer is then disposed. */
  getData(releaseData?: boolean): Promise<Tensor.DataTypeMap[T]>;
  /** Shares the data. */
  reshape(dims: readonly number[]): TypedTensor<T>;
  /** Destroys the buffer of an output that a run made. The location becomes 'none'. */
  dispose(): void;
}

export type Tensor = TypedTensor<Tensor.Type>;
export type OnnxValue = Tensor;

type Elements<T extends Tensor.Type> = T extends 'string'
  ? readonly string[]
  : T extends 'bool'
    ? readonly boolean[] | readonly number[]
    : T extends 'int64' | 'uint64'
      ? readonly bigint[] | readonly number[]
      : T extends 'int4' | 'int2'
        ? Int8Array
        : T extends Packed
          ? never
          : readonly number[] | (T extends 'uint8' ? Uint8ClampedArray : never);

type Inferred = Exclude<Numeric, 'float16' | 'bool' | Packed>;
type TypeOf<Data> = { [T in Inferred]: Data extends Tensor.DataTypeMap[T] ? T : never }[Inferred];

export interface TensorConstructor {
  /** A typed array is used as it is, not copied. Without `dims` the tensor has one axis. */
  new <T extends Tensor.Type>(
    type: T,
    data: Tensor.DataTypeMap[T] | Elements<T>,
    dims?: readonly number[],
  ): TypedTensor<T>;
  new <Data extends Tensor.DataTypeMap[Inferred]>(data: Data, dims?: readonly number[]): TypedTensor<TypeOf<Data>>;
  new (data: Uint8ClampedArray, dims?: readonly number[]): TypedTensor<'uint8'>;
  new (data: readonly string[], dims?: readonly number[]): TypedTensor<'string'>;
  new (data: readonly boolean[], dims?: readonly number[]): TypedTensor<'bool'>;
  /** The buffer stays the caller's, and must belong to the session's device. */
  fromGpuBuffer<T extends Numeric = 'float32'>(
    buffer: Tensor.GpuBufferType,
    options: {
      dataType?: T;
      dims: readonly number[];
      download?(): Promise<Tensor.DataTypeMap[T]>;
      dispose?(): void;
    },
  ): TypedTensor<T>;
}

export declare const Tensor: TensorConstructor;

export declare namespace InferenceSession {
  type OnnxValueMapType = { readonly [name: string]: Tensor };
  type FeedsType = { readonly [name: string]: Tensor | Cache };
  type ReturnType = OnnxValueMapType;
  /** The names of the outputs to return, or for each the tensor to fill, or null. */
  type FetchesType = readonly string[] | { readonly [name: string]: Tensor | Cache | null };
  type OutputLocation = 'cpu' | 'gpu-buffer';

  interface WebGpuExecutionProviderOption {
    readonly name: 'webgpu';
    /** In place of env.webgpu.device. */
    readonly device?: GpuDevice;
    readonly [ignored: string]: unknown;
  }
  type ExecutionProviderConfig = 'webgpu' | 'wasm' | 'cpu' | (string & {}) | WebGpuExecutionProviderOption | {
    readonly name: string;
  };

  interface SessionOptions {
    /** The first that can open the model is used. By default that is WebGPU on a real GPU, and otherwise wasm. */
    executionProviders?: readonly ExecutionProviderConfig[];
    /** Fixes the open sizes of these names. */
    freeDimensionOverrides?: { readonly [name: string]: number };
    /** `path` is the location that the model holds. A string is both path and URL. */
    externalData?: readonly (string | { readonly path: string; readonly data: FileSource })[];
    /** For all outputs or by name. A session on wasm ignores it. */
    preferredOutputLocation?: OutputLocation | { readonly [name: string]: OutputLocation };
    /** On wasm, in place of env.wasm.numThreads. */
    intraOpNumThreads?: number;
    /** As if startProfiling were called. */
    enableProfiling?: boolean;
    /** `tercel` holds options of the C interface, such as `precision`. */
    extra?: { readonly tercel?: { readonly [key: string]: string | number }; readonly [ignored: string]: unknown };

    // These are accepted and have no effect.
    graphOptimizationLevel?: string;
    executionMode?: string;
    enableCpuMemArena?: boolean;
    enableMemPattern?: boolean;
    enableGraphCapture?: boolean;
    interOpNumThreads?: number;
    logId?: string;
    logSeverityLevel?: number;
    logVerbosityLevel?: number;
  }

  interface RunOptions {
    /** Cancels the run if it is true at its start, or on WebGPU between its segments and passes of a loop. */
    terminate?: boolean;

    // These are accepted and have no effect.
    tag?: string;
    logSeverityLevel?: number;
    logVerbosityLevel?: number;
  }

  interface TensorValueMetadata {
    readonly name: string;
    readonly isTensor: true;
    readonly type: Tensor.Type;
    /** An open size is its name, or '' if it has none. */
    readonly shape: readonly (number | string)[];
  }
  interface NonTensorValueMetadata {
    readonly name: string;
    readonly isTensor: false;
  }
  type ValueMetadata = TensorValueMetadata | NonTensorValueMetadata;

  /** Of one run: the report `profile` of the C interface, which has further keys. */
  interface Profile {
    readonly provider: string;
    readonly device: string;
    readonly microseconds: number;
    readonly segments: readonly { readonly kernels: readonly KernelProfile[] }[];
  }
  interface KernelProfile {
    readonly name: string;
    readonly nodes: readonly string[];
    readonly microseconds: number;
    readonly calls: number;
    readonly flops: number;
    readonly bytes: number;
  }
}

/** A tensor in a session's own memory. A run that has it as an input and as an output updates it in place. */
export interface Cache {
  readonly type: Tensor.Type;
  /** Along a growing axis, the present length. */
  readonly dims: readonly number[];
  /** Empties a growing cache, drops its end, or takes in more of what it was created with. No element moves. */
  setLength(length: number): Promise<void>;
  /** A copy of all of it, which along a growing axis is its whole capacity. */
  read(): Promise<Tensor>;
  /** Releasing the session does this too. */
  dispose(): Promise<void>;
}

export interface InferenceSession {
  /** The one that was chosen. */
  readonly provider: 'webgpu' | 'wasm';
  /** Those that it got, with the caller's. */
  readonly numThreads: number;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly InferenceSession.ValueMetadata[];
  readonly outputMetadata: readonly InferenceSession.ValueMetadata[];
  /** Runs may overlap, and take place in the order of the calls. Inputs on the CPU are copied before this returns. */
  run(feeds: InferenceSession.FeedsType, options?: InferenceSession.RunOptions): Promise<InferenceSession.ReturnType>;
  run(
    feeds: InferenceSession.FeedsType,
    fetches: InferenceSession.FetchesType,
    options?: InferenceSession.RunOptions,
  ): Promise<InferenceSession.ReturnType>;
  /** Copies the tensor. With `growsAlong`, its size on that axis is the capacity, and the length starts at 0. */
  createCache(contents: Tensor, options?: { growsAlong?: number }): Promise<Cache>;
  /** Later runs time each kernel, which makes them slower. */
  startProfiling(): void;
  /** Returns a profile for each run that has ended since profiling began. */
  endProfiling(): InferenceSession.Profile[];
  /** Waits for the runs that were asked for. Outputs stay valid. */
  release(): Promise<void>;
}

export interface InferenceSessionFactory {
  /** Opens an ONNX model or a Tercel engine. In node a string may be a path. */
  create(model: FileSource, options?: InferenceSession.SessionOptions): Promise<InferenceSession>;
  create(
    buffer: ArrayBufferLike,
    byteOffset: number,
    byteLength?: number,
    options?: InferenceSession.SessionOptions,
  ): Promise<InferenceSession>;
}

export declare const InferenceSession: InferenceSessionFactory;

export declare namespace LanguageModel {
  interface Options
    extends Pick<InferenceSession.SessionOptions, 'executionProviders' | 'externalData' | 'intraOpNumThreads' | 'extra'> {
    /** The most tokens of a prompt and its answer. The default is 2,048, or what the model supports if that is less. */
    contextLength?: number;
    /** How many requests run at once. The default is 1, and others wait. */
    maxBatch?: number;
  }

  /** Without any, the answer is greedy and fills the context. */
  interface Settings {
    maxNewTokens?: number;
    stopTokens?: ArrayLike<number | bigint>;
    repetitionPenalty?: number;
    temperature?: number;
    topK?: number;
    topP?: number;
    minP?: number;
    /** The default is random. */
    seed?: number | bigint;
    /** Ends the answer, without an error. */
    signal?: { readonly aborted: boolean };
  }

  /** The new tokens, without the stop token. The request lasts as long as the loop over it. */
  interface Generation extends AsyncIterable<number> {
    readonly finishReason?: 'stop' | 'length' | 'cancelled';
    /** Of the prompt, which a cache already held. */
    readonly reusedTokens: number;
  }
}

export interface LanguageModel {
  readonly provider: 'webgpu' | 'wasm';
  readonly numThreads: number;
  readonly contextLength: number;
  readonly maxBatch: number;
  readonly vocabularySize: number;
  generate(prompt: ArrayLike<number | bigint>, settings?: LanguageModel.Settings): LanguageModel.Generation;
  /** Answers that are under way then fail. */
  release(): Promise<void>;
}

export declare const LanguageModel: {
  /** Opens a decoder's ONNX file, as onnxruntime-genai's builder or Optimum exports it. */
  create(model: FileSource, options?: LanguageModel.Options): Promise<LanguageModel>;
};

export interface Env {
  /** Both are this package's version. */
  readonly versions: { readonly common: string; readonly web: string };
  /** Has no effect. */
  readonly webgl: Record<string, unknown>;
  /** These are read when the first session is made. */
  readonly wasm: {
    /** The folder of tercel.wasm, with its last slash, or the file's own URL. */
    wasmPaths?: string | { wasm?: string | URL };
    wasmBinary?: ArrayBufferLike | Uint8Array;
    /** Of each later session on wasm. A page has more than one only if it is cross-origin isolated. */
    numThreads?: number;

    // These are accepted and have no effect.
    simd?: boolean;
    proxy?: boolean;
  };
  readonly webgpu: {
    /** The device of later sessions. Set your own, or await the one that Tercel makes from the settings below. */
    device: GpuDevice | Promise<GpuDevice>;
    adapter?: GpuAdapter;
    powerPreference?: 'low-power' | 'high-performance';
    forceFallbackAdapter?: boolean;
    /** Has no effect: endProfiling() returns the times. */
    profiling: Record<string, unknown>;
  };

  // These are accepted and have no effect.
  logLevel?: string;
  debug?: boolean;
}

export declare const env: Env;

declare const all: {
  env: Env;
  InferenceSession: InferenceSessionFactory;
  LanguageModel: typeof LanguageModel;
  Tensor: TensorConstructor;
};
export default all;
