// The token lasts as long as the tab. The graph's frame reads it too.

const KEY = `token ${new URL("../..", import.meta.url).pathname}`;

export const token = () => sessionStorage.getItem(KEY);
export const setToken = (text) => sessionStorage.setItem(KEY, text);
export const forgetToken = () => sessionStorage.removeItem(KEY);
export const credentials = () => (token() ? { Authorization: `Bearer ${token()}` } : {});
