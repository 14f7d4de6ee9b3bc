/* Byte-level BPE that gives the ids of the `tokenizers` library, and maps character spans to token spans. */

#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "added.h"
#include "merges.h"
#include "words.h"

#define CODE_POINTS 0x110000
#define BLOCK 256
#define KEPT_ROOM 65536 /* The scratch memory for a longer word, 36 bytes for each of its own, is given back. */

typedef struct {
    PyObject_HEAD
    Model model;
    Trie added[2]; /* The library looks for the tokens that are not normalized first. */
    int cutting;
    PyObject *classify;
    uint8_t *classes, classified[CODE_POINTS / BLOCK];
} Encoder;

/* One call's text and results. A text has at most one token for each byte. */
typedef struct {
    Cursor text, end;
    Cursor walker; /* With `walked`, the last character position that was turned into a byte position. */
    Py_ssize_t walked, length;
    Cursor *escapes, *escapes_end;
    int32_t *ids, *starts, count;
} Job;

/* ---- Loading ---- */

static size_t table_size(size_t items) {
    size_t size = 16;
    while (size < 2 * items) size *= 2;
    return size;
}

/* Vocabularies spell each byte as a printable character. Gives the size, or 0 for a token of other characters. */
static size_t unspell(Cursor p, Cursor end, uint8_t *out) {
    size_t size = 0;
    for (; p < end; p += char_size(p)) {
        uint32_t c = code_point(p);
        if ((c > 32 && c < 127) || (c > 160 && c < 256 && c != 173)) out[size++] = (uint8_t)c;
        else if (c >= 256 && c <= 288) out[size++] = (uint8_t)(c - 256);
        else if (c > 288 && c <= 322) out[size++] = (uint8_t)(c - 162);
        else if (c == 323) out[size++] = 173;
        else return 0;
    }
    return size;
}

static int load_vocabulary(Model *model, PyObject *vocabulary, int ignore_merges) {
    PyObject *token, *id;
    Py_ssize_t at = 0, size, total = 1;
    while (PyDict_Next(vocabulary, &at, &token, &id)) {
        if (!PyUnicode_AsUTF8AndSize(token, &size)) return 0;
        total += size;
    }
    model->entry_mask = table_size(PyDict_Size(vocabulary)) - 1;
    model->entries = PyMem_Calloc(model->entry_mask + 1, sizeof(Entry));
    model->spellings = PyMem_Malloc(total);
    if (!model->entries || !model->spellings) return PyErr_NoMemory(), 0;
    memset(model->byte_ids, -1, sizeof model->byte_ids);
    uint32_t used = 0;
    for (at = 0; PyDict_Next(vocabulary, &at, &token, &id);) {
        Cursor spelling = (Cursor)PyUnicode_AsUTF8AndSize(token, &size);
        uint8_t *word = model->spellings + used;
        uint32_t length = (uint32_t)unspell(spelling, spelling + size, word), number = PyLong_AsLong(id);
        if (!length) continue;
        if (length == 1) model->byte_ids[*word] = number;
        *find_entry(model, word, length) = (Entry){used, length, number, ignore_merges ? REACHED : UNTRIED};
        used += length;
    }
    return !PyErr_Occurred();
}

static long id_of(PyObject *vocabulary, PyObject *token) {
    PyObject *id = token ? PyDict_GetItem(vocabulary, token) : NULL;
    return id ? PyLong_AsLong(id) : -1;
}

static int load_merges(Model *model, PyObject *vocabulary, PyObject *merges) {
    Py_ssize_t count = PyList_Size(merges);
    model->merge_mask = table_size(count) - 1;
    if (!(model->merges = PyMem_Calloc(model->merge_mask + 1, sizeof(Merge)))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t rank = 0; rank < count; rank++) {
        PyObject *pair = PyList_GetItem(merges, rank), *first = PyList_GetItem(pair, 0);
        PyObject *second = first ? PyList_GetItem(pair, 1) : NULL;
        PyObject *both = second ? PyUnicode_Concat(first, second) : NULL;
        if (!both) return 0;
        long left = id_of(vocabulary, first), right = id_of(vocabulary, second), id = id_of(vocabulary, both);
        Py_DECREF(both);
        if (left < 0 || right < 0 || id < 0) return PyErr_SetString(PyExc_ValueError, "a merge has no token"), 0;
        *find_merge(model, left, right) = (Merge){left, right, (uint32_t)rank + 1, id};
    }
    return 1;
}

static int load_added(Encoder *self, PyObject *added) {
    for (Py_ssize_t at = 0; at < PyList_Size(added); at++) {
        PyObject *content;
        int id, normalized;
        Py_ssize_t size;
        if (!PyArg_ParseTuple(PyList_GetItem(added, at), "Uip", &content, &id, &normalized)) return 0;
        Cursor token = (Cursor)PyUnicode_AsUTF8AndSize(content, &size);
        if (!token) return 0;
        Trie *trie = &self->added[normalized];
        Node *nodes = PyMem_Realloc(trie->nodes, (trie->count + size + 1) * sizeof(Node));
        if (!nodes) return PyErr_NoMemory(), 0;
        trie->nodes = nodes;
        if (size) trie_add(trie, token, size, id);
    }
    return 1;
}

static int classify_block(Encoder *self, uint32_t block) {
    if (self->classified[block]) return 1;
    PyObject *classes = PyObject_CallFunction(self->classify, "I", block * BLOCK);
    int fits = classes && PyBytes_Size(classes) == BLOCK;
    if (fits) memcpy(self->classes + block * BLOCK, PyBytes_AsString(classes), BLOCK);
    else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "classify must give 256 bytes");
    Py_XDECREF(classes);
    return self->classified[block] = (uint8_t)fits;
}

static PyObject *encoder_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *vocabulary, *merges, *added, *classify;
    int cutting, ignore_merges;
    if (!PyArg_ParseTuple(args, "O!O!O!ipO", &PyDict_Type, &vocabulary, &PyList_Type, &merges, &PyList_Type, &added,
                          &cutting, &ignore_merges, &classify))
        return NULL;
    Encoder *self = (Encoder *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->cutting = cutting;
    self->classify = Py_NewRef(classify);
    if (!(self->classes = PyMem_Calloc(CODE_POINTS, 1))) PyErr_NoMemory();
    else if (load_vocabulary(&self->model, vocabulary, ignore_merges) &&
             load_merges(&self->model, vocabulary, merges) && load_added(self, added) && classify_block(self, 0))
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void encoder_free(Encoder *self) {
    void *blocks[] = {self->model.merges,   self->model.entries,  self->model.spellings, self->model.symbols,
                      self->model.heap,     self->added[0].nodes, self->added[1].nodes,  self->classes};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) PyMem_Free(blocks[i]);
    Py_XDECREF(self->classify);
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- Encoding. These give 0 on an exception, and for a byte that has no token. ---- */

static inline void emit(Job *job, int32_t id, Cursor start) {
    job->ids[job->count] = id;
    job->starts[job->count++] = (int32_t)(start - job->text);
}

static void free_room(Model *model) {
    PyMem_Free(model->symbols);
    PyMem_Free(model->heap);
    model->symbols = NULL;
    model->heap = NULL;
    model->room = 0;
}

static int make_room(Model *model, int32_t size) {
    if (size <= model->room) return 1;
    free_room(model);
    model->symbols = PyMem_Malloc(size * sizeof(Symbol));
    model->heap = PyMem_Malloc(3 * sizeof(uint64_t) * size);
    model->room = model->symbols && model->heap ? size : 0;
    return model->room ? 1 : (PyErr_NoMemory(), 0);
}

static inline int encode_word(Model *model, Job *job, Cursor word, int32_t size) {
    Entry *entry = find_entry(model, word, size);
    if (entry->size && entry->state == REACHED) return emit(job, entry->id, word), 1;
    if (!make_room(model, size) || !merge_word(model, word, size)) return 0;
    if (entry->size) entry->state = model->symbols[0].next == size ? REACHED : UNREACHED;
    for (int32_t at = 0; at < size; at = model->symbols[at].next) emit(job, model->symbols[at].id, word + at);
    return 1;
}

static int encode_plain(Encoder *self, Job *job, Cursor p, Cursor end) {
    while (p < end) {
        Cursor stretch = next_stretch(self->cutting, self->classes, p, end);
        for (Cursor next; p < stretch; p = next) {
            next = next_word(self->cutting, self->classes, p, stretch);
            if (!encode_word(&self->model, job, p, (int32_t)(next - p))) return 0;
        }
    }
    return 1;
}

/* An added token that starts at `p` must end by the next escape. */
static Cursor added_limit(const Job *job, Cursor p, Cursor end) {
    Cursor *low = job->escapes, *high = job->escapes_end;
    while (low < high) {
        Cursor *middle = low + (high - low) / 2;
        if (*middle <= p) low = middle + 1;
        else high = middle;
    }
    return low < job->escapes_end && *low < end ? *low : end;
}

static int encode_added(Encoder *self, Job *job, Cursor p, Cursor end, int pass) {
    if (pass == 2) return encode_plain(self, job, p, end);
    const Trie *trie = &self->added[pass];
    Cursor plain = p;
    while (trie->count && p < end) {
        int32_t id = -1;
        Cursor after = trie->roots[*p] ? trie_match(trie, p, added_limit(job, p, end), &id) : NULL;
        if (!after) {
            p++;
            continue;
        }
        if (!encode_added(self, job, plain, p, pass + 1)) return 0;
        emit(job, id, p);
        plain = p = after;
    }
    return encode_added(self, job, plain, end, pass + 1);
}

/* The byte at which a character starts; NULL with an exception for a position outside the text. */
static Cursor byte_of(Job *job, Py_ssize_t position) {
    if (position < 0 || position > job->length)
        return PyErr_SetString(PyExc_IndexError, "a position lies outside the text"), NULL;
    if (job->length == job->end - job->text) return job->text + position;
    for (; job->walked < position; job->walked++) job->walker += char_size(job->walker);
    for (; job->walked > position; job->walked--)
        while ((*--job->walker & 0xC0) == 0x80) {}
    return job->walker;
}

static int32_t tokens_starting_before(const Job *job, Py_ssize_t offset) {
    int32_t low = 0, high = job->count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (job->starts[middle] < offset) low = middle + 1;
        else high = middle;
    }
    return low;
}

static PyObject *token_spans(Job *job, PyObject *spans) {
    PyObject *found = PyList_New(PyList_Size(spans));
    for (Py_ssize_t at = 0; found && at < PyList_Size(spans); at++) {
        Py_ssize_t a, b;
        Cursor start, end;
        PyObject *span = NULL;
        if (PyArg_ParseTuple(PyList_GetItem(spans, at), "nn", &a, &b) && (start = byte_of(job, a)) &&
            (end = byte_of(job, b))) {
            int32_t first = start < job->end ? tokens_starting_before(job, start - job->text + 1) - 1 : job->count;
            span = Py_BuildValue("ii", first, tokens_starting_before(job, end - job->text));
        }
        if (!span || PyList_SetItem(found, at, span)) Py_CLEAR(found);
    }
    return found;
}

static int prepare_job(Encoder *self, Job *job, PyObject *escapes) {
    size_t size = job->end - job->text + 1;
    job->ids = PyMem_Malloc(2 * size * sizeof(int32_t));
    job->escapes = job->escapes_end = PyMem_Malloc(PyList_Size(escapes) * sizeof(Cursor));
    if (!job->ids || !job->escapes) return PyErr_NoMemory(), 0;
    job->starts = job->ids + size;
    for (Py_ssize_t at = 0; at < PyList_Size(escapes); at++)
        if (!(*job->escapes_end++ = byte_of(job, PyLong_AsSsize_t(PyList_GetItem(escapes, at))))) return 0;
    if (job->length < job->end - job->text)
        for (Cursor p = job->text; p < job->end; p += char_size(p))
            if (*p >= 0x80 && !classify_block(self, code_point(p) / BLOCK)) return 0;
    return 1;
}

static PyObject *encoder_encode(Encoder *self, PyObject *args) {
    PyObject *text, *spans, *escapes, *result = NULL;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "UO!O!", &text, &PyList_Type, &spans, &PyList_Type, &escapes)) return NULL;
    Cursor bytes = (Cursor)PyUnicode_AsUTF8AndSize(text, &size);
    if (!bytes) return NULL;
    if (size >= INT32_MAX) Py_RETURN_NONE;
    Job job = {.text = bytes, .end = bytes + size, .walker = bytes, .length = PyUnicode_GetLength(text)};
    if (prepare_job(self, &job, escapes) && encode_added(self, &job, job.text, job.end, 0)) {
        PyObject *ids = PyByteArray_FromStringAndSize((char *)job.ids, job.count * sizeof(int32_t));
        PyObject *found = ids ? token_spans(&job, spans) : NULL;
        result = found ? PyTuple_Pack(2, ids, found) : NULL;
        Py_XDECREF(ids);
        Py_XDECREF(found);
    } else if (!PyErr_Occurred()) {
        result = Py_NewRef(Py_None);
    }
    PyMem_Free(job.ids);
    PyMem_Free(job.escapes);
    if (self->model.room > KEPT_ROOM) free_room(&self->model);
    return result;
}

static PyMethodDef methods[] = {
    {"encode", (PyCFunction)encoder_encode, METH_VARARGS, "encode(text, spans, escapes) -> (ids, spans) | None"},
    {NULL},
};
static PyType_Slot slots[] = {{Py_tp_new, encoder_new}, {Py_tp_dealloc, encoder_free}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"vlmprep.encoding.tokens._bpe.Encoder", sizeof(Encoder), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_bpe", NULL, -1};

PyMODINIT_FUNC PyInit__bpe(void) {
    PyObject *module = PyModule_Create(&definition), *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Encoder", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
