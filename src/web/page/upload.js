// Uploading a file of rows, or a folder of files.

import { authorization } from "./access.js";
import { address, api, errorOf } from "./api.js";

const WANTED = {
  text: /\.(jsonl|ndjson|json|csv|tsv|parquet|txt|md)(\.gz)?$/i,
  image: /\.(png|jpe?g|jpe|jfif|webp|txt)$|^metadata\.(jsonl|csv|parquet)$/i,
};

// fetch() tells nothing of an upload's progress.
function put(query, file, signal, onProgress) {
  signal.throwIfAborted();
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open("PUT", address("api/upload", query));
    for (const [header, value] of Object.entries(authorization())) request.setRequestHeader(header, value);
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onloadend = () => {
      signal.removeEventListener("abort", abort);
      if (request.status === 200) resolve();
      else
        reject(
          request.status
            ? errorOf(request.status, request.responseText)
            : new Error(`the upload of ${file.name} was cut short`),
        );
    };
    signal.addEventListener("abort", abort);
    request.send(file);
  });
}

// "rows.csv", or else "rows-2.csv" and so on.
export function freeName(stem, extension, taken) {
  let name = stem + extension;
  const lower = new Set(taken.map((each) => each.toLowerCase())); // as on a Mac's disk
  for (let number = 2; lower.has(name.toLowerCase()); ++number) name = `${stem}-${number}${extension}`;
  return name;
}

// Gives the dataset's name in the workspace, and the files that were left out. Several files become one folder.
export async function upload(files, kind, signal, onProgress) {
  const { uploads, max_upload_bytes: limit } = await api("GET", "api/choices", { signal });
  const pathOf = (file) => file.webkitRelativePath.split("/").slice(1).join("/") || file.name;
  const visible = files.filter((file) => !/(^|\/)\./.test(pathOf(file)));
  const wanted = visible.filter((file) => WANTED[kind].test(file.name));
  if (wanted.length === 0) {
    throw new Error(
      kind === "text"
        ? "Wanted a .jsonl, .json, .csv, .tsv, .parquet, .txt or .md file."
        : "Wanted PNG, JPEG or WebP images, with their captions as .txt files.",
    );
  }
  const large = wanted.find((file) => file.size > limit);
  if (large)
    throw new Error(
      `${large.name} is larger than ${limit / 2 ** 30} GiB: copy it into the workspace instead.`,
    );

  const alone = kind === "text" && wanted.length === 1;
  const [, stem, extension] = alone
    ? wanted[0].name.match(/^(.*?)(\.[^.]*(?:\.gz)?)$/is)
    : [null, wanted[0].webkitRelativePath.split("/")[0] || (kind === "text" ? "rows" : "images"), ""];
  const name = freeName(stem, extension, uploads);
  const total = wanted.reduce((sum, file) => sum + file.size, 0);
  const batch = Math.floor(Math.random() * 2 ** 31);
  let sent = 0;
  try {
    for (const file of wanted) {
      await put(alone ? { name } : { batch, name: pathOf(file) }, file, signal, (loaded) =>
        onProgress(sent + loaded, total),
      );
      sent += file.size;
    }
    if (!alone) await api("POST", "api/upload", { query: { batch, name, files: wanted.length } });
  } catch (error) {
    if (!alone) await api("DELETE", "api/upload", { query: { batch } });
    throw error;
  }
  return {
    name: `uploads/${name}`,
    leftOut: visible.filter((file) => !WANTED[kind].test(file.name)).map(pathOf),
  };
}
