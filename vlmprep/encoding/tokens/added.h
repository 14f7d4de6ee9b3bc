/* Added tokens, which are looked for before the text is cut into words. */

typedef struct {
    int32_t child, sibling; /* Node 0 stands for none. */
    int32_t id;             /* That of the token that ends here, or -1. */
    uint8_t byte, strips_left, strips_right;
} Node;

typedef struct {
    int32_t roots[256];
    Node *nodes;
    int32_t count;
    int only_root; /* The byte that all tokens start with, such as <; or -1. */
} Trie;

/* Return the node at which the token ends. `nodes` must have room for every byte of it, and it must have one. */
static Node *trie_add(Trie *trie, Cursor token, size_t size) {
    int32_t *link = &trie->roots[token[0]];
    Node *node = NULL;
    trie->only_root = !trie->count || trie->only_root == token[0] ? token[0] : -1;
    for (size_t i = 0; i < size; i++) {
        while (*link && trie->nodes[*link].byte != token[i]) link = &trie->nodes[*link].sibling;
        if (!*link) trie->nodes[*link = ++trie->count] = (Node){.id = -1, .byte = token[i]};
        node = &trie->nodes[*link];
        link = &node->child;
    }
    return node;
}

/* Return the first byte from `p` on that some token starts with, or `end`. */
static inline Cursor next_root(const Trie *trie, Cursor p, Cursor end) {
    if (trie->only_root >= 0) {
        Cursor found = memchr(p, trie->only_root, end - p);
        return found ? found : end;
    }
    while (p < end && !trie->roots[*p]) p++;
    return p;
}

/* Return the longest token at `p`, and where it ends; or NULL. */
static inline const Node *trie_match(const Trie *trie, Cursor p, Cursor end, Cursor *after) {
    const Node *found = NULL;
    for (int32_t node = trie->roots[*p]; p < end; node = trie->nodes[node].child) {
        while (node && trie->nodes[node].byte != *p) node = trie->nodes[node].sibling;
        if (!node) break;
        p++;
        if (trie->nodes[node].id >= 0) found = &trie->nodes[node], *after = p;
    }
    return found;
}
