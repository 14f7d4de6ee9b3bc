/* BPE that gives the ids of the `tokenizers` library, and maps character spans to token spans.
 *
 * This file is the interface to Python, which kernel.py wraps. Each header builds on those before it.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "words.h"
#include "added.h"
#include "merges.h"
#include "vocabulary.h"
#include "encoding.h"

#define KEPT_ROOM 65536 /* The scratch memory for a longer word, 44 bytes for each of its own, is given back. */
#define MASKED (-100)

/* ---- Loading. These give 0 on an exception. ---- */

static int load_added(Tokenizer *self, PyObject *added) {
    for (Py_ssize_t at = 0; at < PyList_Size(added); at++) {
        Cursor token;
        Py_ssize_t size;
        int id, normalized, left, right;
        if (!PyArg_ParseTuple(PyList_GetItem(added, at), "s#ippp", &token, &size, &id, &normalized, &left, &right))
            return 0;
        if (!size) continue;
        Trie *trie = &self->added[normalized];
        Node *nodes = PyMem_Realloc(trie->nodes, (trie->count + size + 1) * sizeof(Node));
        if (!nodes) return PyErr_NoMemory(), 0;
        trie->nodes = nodes;
        Node *node = trie_add(trie, token, size);
        node->id = id, node->strips_left = (uint8_t)left, node->strips_right = (uint8_t)right;
        self->strips |= left | right;
    }
    return 1;
}

static int classify_block(Tokenizer *self, uint32_t block) {
    PyObject *classes = PyObject_CallFunction(self->classify, "I", block * BLOCK);
    int fits = classes && PyBytes_Size(classes) == BLOCK;
    if (fits) memcpy(self->classes + block * BLOCK, PyBytes_AsString(classes), BLOCK);
    else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "classify must give 256 bytes");
    Py_XDECREF(classes);
    return self->classified[block] = (uint8_t)fits;
}

static PyObject *tokenizer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Cursor vocabulary, merges;
    Py_ssize_t vocabulary_size, merges_size;
    PyObject *added, *classify;
    int cutting, prepending, ignores_merges, has_fallback;
    if (!PyArg_ParseTuple(args, "y#y#O!iippO", &vocabulary, &vocabulary_size, &merges, &merges_size, &PyList_Type,
                          &added, &cutting, &prepending, &ignores_merges, &has_fallback, &classify))
        return NULL;
    Tokenizer *self = (Tokenizer *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->cutting = cutting;
    self->prepending = prepending;
    self->model.of_characters = cutting >= UNCUT;
    self->model.ignores_merges = ignores_merges;
    self->classify = Py_NewRef(classify);
    self->classes = PyMem_Calloc(CODE_POINTS, 1);
    self->cache = new_table(sizeof(Cached) << CACHE_BITS);
    if (!self->classes || !self->cache) PyErr_NoMemory();
    else if (load_vocabulary(&self->model, (Json){vocabulary, vocabulary + vocabulary_size}, has_fallback) &&
             load_merges(&self->model, (Json){merges, merges + merges_size}) && load_added(self, added) &&
             classify_block(self, 0))
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void tokenizer_free(Tokenizer *self) {
    free(self->model.merges), free(self->model.entries), free(self->cache);
    PyMem_Free(self->model.hashes), PyMem_Free(self->model.spellings), PyMem_Free(self->classes);
    PyMem_Free(self->added[0].nodes), PyMem_Free(self->added[1].nodes);
    free_room(&self->model);
    Py_XDECREF(self->classify);
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- Texts and spans. These give 0 on an exception, and for a text that is left to the reference. ---- */

static inline int are_eight_ascii(Cursor p) { return !(eight_bytes(p) & 0x80 * EACH_BYTE); }

static inline int is_ascii(const String *string) { return string->length == string->end - string->start; }

/* Join a text's strings in the job, which may have held another, and classify the characters that are new. */
static int start_job(Tokenizer *self, Job *job, PyObject *strings, Py_ssize_t longest) {
    Py_ssize_t count = PyList_Size(strings), length = 0, size = 0, own;
    if (count < 0) return 0;
    for (Py_ssize_t at = 0; at < count; at++, size += own) {
        PyObject *string = PyList_GetItem(strings, at);
        if ((own = PyUnicode_GetLength(string)) < 0 || (length += own) > longest) return 0;
        if (!PyUnicode_AsUTF8AndSize(string, &own)) return 0;
    }
    if (size >= INT32_MAX / 2) return 0;
    if (!job->copy || (size_t)size > job->room) {
        size_t most_tokens = self->prepending ? 2 * size : size; /* One for each byte, and each prepended space. */
        PyMem_Free(job->copy), PyMem_Free(job->ids), PyMem_Free(job->starts);
        job->copy = PyMem_Malloc(1 + size + PADDING);
        job->ids = PyMem_Malloc(most_tokens * sizeof(int32_t));
        job->starts = PyMem_Malloc(most_tokens * sizeof(int32_t));
        job->room = size;
        if (!job->copy || !job->ids || !job->starts) return PyErr_NoMemory(), 0;
    }
    if (!job->strings || count > job->string_room) {
        PyMem_Free(job->strings);
        if (!(job->strings = PyMem_Malloc((count + 1) * sizeof(String)))) return PyErr_NoMemory(), 0;
        job->string_room = count;
    }
    uint8_t *out = job->copy;
    *out++ = 0;
    job->text = out;
    for (Py_ssize_t at = 0; at < count; at++, out += own) {
        PyObject *string = PyList_GetItem(strings, at);
        const char *bytes = PyUnicode_AsUTF8AndSize(string, &own);
        memcpy(out, bytes, own);
        job->strings[at] = (String){out, out + own, PyUnicode_GetLength(string), out, 0};
    }
    job->end = memset(out, 0, PADDING);
    job->string_count = count;
    job->count = 0;
    for (const String *string = job->strings; string < job->strings + count; string++)
        for (Cursor p = string->start; !is_ascii(string) && p < string->end; p += are_eight_ascii(p) ? 8 : char_size(p))
            if (!self->classified[code_point(p) / BLOCK] && !classify_block(self, code_point(p) / BLOCK)) return 0;
    return 1;
}

static void end_job(Tokenizer *self, Job *job) {
    PyMem_Free(job->copy), PyMem_Free(job->ids), PyMem_Free(job->starts);
    PyMem_Free(job->strings), PyMem_Free(job->escapes);
    if (self->model.room > KEPT_ROOM) free_room(&self->model);
}

/* A whole number from 0 to `most`, or -1 with an exception. */
static Py_ssize_t index_of(PyObject *number, Py_ssize_t most) {
    Py_ssize_t index = number ? PyNumber_AsSsize_t(number, PyExc_IndexError) : -1;
    if (index >= 0 && index <= most) return index;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "a position lies outside the text");
    return -1;
}

/* The byte at which a character of the string starts; NULL with an exception for a position outside it. */
static Cursor byte_of(String *string, PyObject *number) {
    Py_ssize_t position = index_of(number, string->length);
    if (position < 0) return NULL;
    if (is_ascii(string)) return string->start + position;
    while (string->walked < position) {
        int skips_eight = position - string->walked >= 8 && are_eight_ascii(string->walker);
        string->walked += skips_eight ? 8 : 1;
        string->walker += skips_eight ? 8 : char_size(string->walker);
    }
    for (; string->walked > position; string->walked--) string->walker = char_before(string->walker);
    return string->walker;
}

/* As `byte_of`, for the string and the position in it that a tuple holds from `at` on. */
static Cursor byte_in_strings(Job *job, PyObject *tuple, Py_ssize_t at) {
    Py_ssize_t string = index_of(PyTuple_GetItem(tuple, at), job->string_count - 1);
    return string < 0 ? NULL : byte_of(&job->strings[string], PyTuple_GetItem(tuple, at + 1));
}

static int find_escapes(Job *job, PyObject *escapes) {
    if (!PyList_Size(escapes)) return 1;
    job->escapes = job->escapes_end = PyMem_Malloc(PyList_Size(escapes) * sizeof(Cursor));
    if (!job->escapes) return PyErr_NoMemory(), 0;
    for (Py_ssize_t at = 0; at < PyList_Size(escapes); at++)
        if (!(*job->escapes_end++ = byte_of(job->strings, PyList_GetItem(escapes, at)))) return 0;
    return 1;
}

/* Find the tokens that hold any of a span of characters. */
static int find_tokens(const Tokenizer *self, Job *job, Cursor start, Cursor end, int32_t *first, int32_t *last) {
    *first = token_at(job, start);
    *last = tokens_starting_before(job, end);
    /* The reference has a rule for a header that took in the white space at a span's start. */
    return !(self->strips && token_start(job, *first) < start &&
             self->classes[code_point(char_before(token_start(job, *first + 1)))] & SPACE);
}

static PyObject *token_spans(const Tokenizer *self, Job *job, PyObject *spans) {
    PyObject *found = PyList_New(PyList_Size(spans));
    for (Py_ssize_t at = 0; found && at < PyList_Size(spans); at++) {
        int32_t first, last;
        PyObject *given = PyList_GetItem(spans, at), *span = NULL;
        Cursor start = byte_of(job->strings, PyTuple_GetItem(given, 0));
        Cursor end = start ? byte_of(job->strings, PyTuple_GetItem(given, 1)) : NULL;
        if (end && find_tokens(self, job, start, end, &first, &last)) span = Py_BuildValue("ii", first, last);
        if (!span || PyList_SetItem(found, at, span)) Py_CLEAR(found);
    }
    return found;
}

static PyObject *tokenizer_encode(Tokenizer *self, PyObject *args) {
    PyObject *text, *spans, *escapes, *found = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "UO!O!", &text, &PyList_Type, &spans, &PyList_Type, &escapes)) return NULL;
    PyObject *strings = Py_BuildValue("[O]", text);
    if (!strings) return NULL;
    Job job = {0};
    if (start_job(self, &job, strings, PY_SSIZE_T_MAX) && find_escapes(&job, escapes) && encode_text(self, &job))
        found = token_spans(self, &job, spans);
    size_t size = job.count * sizeof(int32_t);
    if (found) result = Py_BuildValue("NN", PyByteArray_FromStringAndSize((char *)job.ids, size), found);
    else if (!PyErr_Occurred()) result = Py_NewRef(Py_None);
    end_job(self, &job);
    Py_DECREF(strings);
    return result;
}

/* Write the job's ids and labels into two byte arrays that hold `count` of each, and grow them if need be. */
static int append_job(const Tokenizer *self, Job *job, PyObject *spans, PyObject *ids, PyObject *labels, size_t count) {
    if (!PyList_Check(spans)) return PyErr_SetString(PyExc_TypeError, "a text's spans must be a list"), 0;
    Py_ssize_t size = (count + job->count) * sizeof(int32_t);
    if (size > PyByteArray_Size(ids) && (PyByteArray_Resize(ids, 2 * size) || PyByteArray_Resize(labels, 2 * size)))
        return 0;
    if (!job->count) return 1;
    memcpy((int32_t *)PyByteArray_AsString(ids) + count, job->ids, job->count * sizeof(int32_t));
    int32_t *own = (int32_t *)PyByteArray_AsString(labels) + count, first, last;
    for (int32_t at = 0; at < job->count; at++) own[at] = MASKED;
    for (Py_ssize_t at = 0; at < PyList_Size(spans); at++) {
        PyObject *span = PyList_GetItem(spans, at);
        Cursor start = byte_in_strings(job, span, 0), end = start ? byte_in_strings(job, span, 2) : NULL;
        if (!end || !find_tokens(self, job, start, end, &first, &last)) return 0;
        if (first < last) memcpy(own + first, job->ids + first, (last - first) * sizeof(int32_t));
    }
    return 1;
}

static PyObject *tokenizer_encode_many(Tokenizer *self, PyObject *args) {
    PyObject *texts, *spans;
    Py_ssize_t longest;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyList_Type, &texts, &PyList_Type, &spans, &longest)) return NULL;
    if (PyList_Size(texts) != PyList_Size(spans))
        return PyErr_SetString(PyExc_ValueError, "each text needs a list of spans"), NULL;
    PyObject *ids = PyByteArray_FromStringAndSize(NULL, 0), *labels = PyByteArray_FromStringAndSize(NULL, 0);
    PyObject *ends = PyList_New(PyList_Size(texts));
    Job job = {0};
    size_t count = 0;
    for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyList_Size(texts); at++) {
        if (start_job(self, &job, PyList_GetItem(texts, at), longest) && encode_text(self, &job) &&
            append_job(self, &job, PyList_GetItem(spans, at), ids, labels, count))
            count += job.count;
        else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) PyErr_Clear();
        if (!PyErr_Occurred()) PyList_SetItem(ends, at, PyLong_FromSize_t(count));
    }
    end_job(self, &job);
    size_t size = count * sizeof(int32_t);
    if (!PyErr_Occurred() && !PyByteArray_Resize(ids, size) && !PyByteArray_Resize(labels, size))
        return Py_BuildValue("NNN", ids, labels, ends);
    Py_XDECREF(ids);
    Py_XDECREF(labels);
    Py_XDECREF(ends);
    return NULL;
}

static PyObject *tokenizer_count(Tokenizer *self, PyObject *nothing) { return PyLong_FromSize_t(self->model.count); }

static PyMethodDef methods[] = {
    {"count", (PyCFunction)tokenizer_count, METH_NOARGS, "count() -> the tokens in the vocabulary that was read"},
    {"encode", (PyCFunction)tokenizer_encode, METH_VARARGS, "encode(text, spans, escapes) -> (ids, spans) | None"},
    {"encode_many", (PyCFunction)tokenizer_encode_many, METH_VARARGS,
     "encode_many(texts, spans, longest) -> (ids, labels, ends)"},
    {NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_new, tokenizer_new}, {Py_tp_dealloc, tokenizer_free}, {Py_tp_methods, methods}, {0},
};
static PyType_Spec spec = {"vlmprep.encoding.tokens._bpe.Tokenizer", sizeof(Tokenizer), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_bpe", NULL, -1};

PyMODINIT_FUNC PyInit__bpe(void) {
    PyObject *module = PyModule_Create(&definition), *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Tokenizer", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
