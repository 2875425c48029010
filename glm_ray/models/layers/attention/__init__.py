"""The kinds of attention: GQA, MLA over the whole context or over DSA's selection, and KDA."""
