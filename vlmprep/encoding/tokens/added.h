/* Added tokens, which are looked for before the text is cut into words. */

typedef struct { int32_t child, sibling, id; uint8_t byte; } Node; /* Node 0 stands for none. */

typedef struct {
    int32_t roots[256];
    Node *nodes;
    int32_t count;
} Trie;

/* `nodes` must have room for every byte of the token. */
static void trie_add(Trie *trie, const uint8_t *token, size_t size, int32_t id) {
    int32_t *link = &trie->roots[token[0]];
    for (size_t i = 0; i < size; i++) {
        while (*link && trie->nodes[*link].byte != token[i]) link = &trie->nodes[*link].sibling;
        if (!*link) trie->nodes[*link = ++trie->count] = (Node){0, 0, -1, token[i]};
        if (i + 1 == size) trie->nodes[*link].id = id;
        link = &trie->nodes[*link].child;
    }
}

/* The end of the longest token at `p`, with its id; or NULL. */
static inline const uint8_t *trie_match(const Trie *trie, const uint8_t *p, const uint8_t *end, int32_t *id) {
    const uint8_t *found = NULL;
    for (int32_t node = trie->roots[*p]; p < end; node = trie->nodes[node].child) {
        while (node && trie->nodes[node].byte != *p) node = trie->nodes[node].sibling;
        if (!node) break;
        p++;
        if (trie->nodes[node].id >= 0) found = p, *id = trie->nodes[node].id;
    }
    return found;
}
