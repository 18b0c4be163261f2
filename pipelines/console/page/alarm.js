// The alarm's sound. A browser plays none until the user has interacted with the page, and the button #sound shows that.

import { getElement, readSetting, writeSetting } from "./shared.js";

const SOUND_KEY = "lookout-sound";
const TONE_SECONDS = 0.18;
const MELODIES = { event: [880, 1175, 880, 1175, 880, 1175], outage: [520, 390, 290], confirmation: [880] }; // Hz

const context = new AudioContext();
let isEnabled = readSetting(SOUND_KEY) !== "off";

const isAudible = () => isEnabled && context.state === "running";

export function playAlarm(kind) {
  if (!isAudible()) return;
  const oscillator = new OscillatorNode(context, { type: "triangle" });
  const volume = new GainNode(context, { gain: 0 });
  MELODIES[kind].forEach((frequency, index) => {
    const time = context.currentTime + index * TONE_SECONDS;
    oscillator.frequency.setValueAtTime(frequency, time);
    volume.gain.setTargetAtTime(0.6, time, 0.005);
    volume.gain.setTargetAtTime(0, time + 0.75 * TONE_SECONDS, 0.01);
  });
  oscillator.connect(volume).connect(context.destination);
  oscillator.start();
  oscillator.stop(context.currentTime + MELODIES[kind].length * TONE_SECONDS);
  if (kind !== "confirmation") navigator.vibrate?.([300, 100, 300]);
}

function drawButton() {
  getElement("sound").textContent = isAudible() ? "Sound on" : "Sound off";
  getElement("sound").classList.toggle("off", !isAudible());
}

getElement("sound").onclick = async (event) => {
  event.stopPropagation();
  isEnabled = !isAudible();
  writeSetting(SOUND_KEY, isEnabled ? null : "off");
  await context.resume();
  drawButton();
  playAlarm("confirmation");
};
for (const type of ["click", "keydown"]) document.addEventListener(type, ({ target }) => target.id === "sound" || context.resume());
context.onstatechange = drawButton;
drawButton();
