export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export const capital = (word) => word[0].toUpperCase() + word.slice(1);

export function clock(seconds) {
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}
