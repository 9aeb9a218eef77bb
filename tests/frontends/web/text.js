// Calls the demo's tokeniser and its renderer of chat templates.
import { renderTemplate } from './node_modules/tercel-web/demo/template.js';
import { Tokenizer } from './node_modules/tercel-web/demo/tokenizer.js';

function orMessage(work) {
  try {
    return work();
  } catch (error) {
    return { error: error.message };
  }
}

export const tokenise = ({ file, texts }) =>
  orMessage(() => {
    const tokenizer = new Tokenizer(file);
    return texts.map((text) => tokenizer.encode(text)).map((ids) => [ids, tokenizer.decode(ids)]);
  });

export const render = ({ templates, variables }) =>
  templates.map((template) => orMessage(() => renderTemplate(template, variables)));
