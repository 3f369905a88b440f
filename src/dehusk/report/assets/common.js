// Helpers. page.py concatenates the scripts in the order of SCRIPT_NAMES, so they share one scope.
"use strict";
const selectOne = (selector, root = document) => root.querySelector(selector);
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const pageData = JSON.parse(selectOne("#page-data").textContent);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

document.documentElement.classList.add("scripted");
