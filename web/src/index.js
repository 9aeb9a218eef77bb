import { env } from './env.js';
import { LanguageModel } from './language.js';
import { InferenceSession } from './session.js';
import { Tensor } from './tensor.js';

export { env, InferenceSession, LanguageModel, Tensor };
export default { env, InferenceSession, LanguageModel, Tensor };
