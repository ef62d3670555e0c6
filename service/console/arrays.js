// Array operations that return a copy, as state updates need.

export const removeAt = (array, index) => array.toSpliced(index, 1);
export const updateAt = (array, index, changes) =>
  array.with(index, { ...array[index], ...changes });
export const appendUnique = (array, value) => [...new Set([...array, value])];
export const sumField = (rows, field) => rows.reduce((total, row) => total + row[field], 0);
