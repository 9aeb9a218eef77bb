// A pad to draw on, and its picture in the form that the digits were trained in.

const SIDE = 8;
const FINE = 32; // each of the model's pixels is the ink in 4 by 4 of these
const FINE_PEN = 5.5;
const FINE_WIDTH = 20;

function paint(context, strokes, place, pen) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { lineWidth: pen, lineCap: 'round', lineJoin: 'round', strokeStyle: '#fff' });
  for (const stroke of strokes) {
    context.beginPath();
    context.moveTo(...place(stroke[0]));
    for (const point of stroke) context.lineTo(...place(point));
    context.stroke();
  }
}

function arc(x, y, radius, from, to) {
  const angles = Array.from({ length: 41 }, (_, i) => ((from + ((to - from) * i) / 40) * Math.PI) / 180);
  return angles.map((angle) => [x + 1.15 * radius * Math.cos(angle), y + radius * Math.sin(angle)]);
}

export class Pad {
  #context;
  #fine = new OffscreenCanvas(FINE, FINE).getContext('2d', { willReadFrequently: true });
  #strokes = [[...arc(0.49, 0.34, 0.15, -155, 90), ...arc(0.49, 0.66, 0.17, -90, 155)]];
  #showsExample = true;
  #onChange;

  constructor(canvas, onChange) {
    this.#context = canvas.getContext('2d');
    this.#onChange = onChange;
    const at = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      if (this.#showsExample) this.#strokes = [];
      this.#showsExample = false;
      this.#strokes.push([at(event)]);
      this.#show();
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      this.#strokes.at(-1)?.push(at(event));
      this.#show();
      onChange({ isFinal: false });
    };
    canvas.onlostpointercapture = () => onChange({ isFinal: true });
    this.#show();
  }

  get isEmpty() {
    return !this.#strokes.length;
  }

  clear() {
    this.#strokes = [];
    this.#show();
    this.#onChange({ isFinal: false });
  }

  #show() {
    const side = this.#context.canvas.width;
    paint(this.#context, this.#strokes, ([x, y]) => [x * side, y * side], side / 16);
  }

  /** From 0 to 1, with the drawing centred and at full height. */
  pixels() {
    const [[x, width], [y, height]] = [0, 1].map((axis) => {
      const places = this.#strokes.flat().map((point) => point[axis]);
      const [low, high] = [Math.min(...places), Math.max(...places)];
      return [(low + high) / 2, Math.max(high - low, 0.01)];
    });
    const down = (FINE - FINE_PEN) / height;
    const across = Math.min(down, FINE_WIDTH / width);
    const place = (at) => [FINE / 2 + (at[0] - x) * across, FINE / 2 + (at[1] - y) * down];
    paint(this.#fine, this.#strokes, place, FINE_PEN);
    const { data } = this.#fine.getImageData(0, 0, FINE, FINE);
    const pixels = new Float32Array(SIDE * SIDE);
    for (let i = 0; i < FINE * FINE; i++)
      pixels[(Math.floor(i / FINE) >> 2) * SIDE + ((i % FINE) >> 2)] += data[4 * i + 3] / 255 / 16;
    return pixels;
  }
}
