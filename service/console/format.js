// Formatting of numbers, times and identifiers.

const SECONDS_PER_UNIT = { day: 86400, hour: 3600, minute: 60, second: 1 };

export const NO_VALUE = "–";

export const formatCount = (count) => count.toLocaleString("en", { maximumFractionDigits: 0 });
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (share) => `${(100 * share).toFixed(1)}%`;
export const formatSigned = (number, digits = 1) =>
  (number < 0 ? "−" : "+") + Math.abs(number).toFixed(digits);
export const formatChange = (share) => `${formatSigned(Math.round(100 * share), 0)}%`;
export const formatMoney = (amount) =>
  amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const formatDateTime = (time) =>
  new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });

/** Turns an identifier such as "data_lost" into "Data lost". */
export const formatLabel = (identifier) =>
  identifier.charAt(0).toUpperCase() + identifier.slice(1).replaceAll("_", " ");

/** Appends the currency's code to `text`. XXX is the ISO 4217 code for no currency. */
export const labelCurrency = (text, currency) =>
  currency && currency !== "XXX" ? `${text} ${currency}` : text;

/** Shows each currency separately, since amounts in different currencies are never added. */
export function formatRevenue({ revenue, revenue_by_currency }) {
  const amounts = Object.entries(revenue_by_currency ?? {});
  if (!amounts.length) return formatMoney(revenue ?? 0);
  return amounts
    .map(([currency, amount]) => labelCurrency(formatMoney(amount), currency))
    .join(", ");
}

export function formatRelativeTime(time) {
  const elapsedSeconds = (Date.now() - new Date(time)) / 1000;
  if (Math.abs(elapsedSeconds) < 5) return "just now";
  if (elapsedSeconds < 0 || elapsedSeconds > 30 * SECONDS_PER_UNIT.day) return formatDateTime(time);
  const [unit, unitSeconds] = Object.entries(SECONDS_PER_UNIT).find(
    ([, seconds]) => elapsedSeconds >= seconds,
  );
  return `${pluralize(Math.floor(elapsedSeconds / unitSeconds), unit)} ago`;
}
