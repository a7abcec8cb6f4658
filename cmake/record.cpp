// Notes how a library was built, in its .comment section, where tbegen.load reads it beforehand.

asm(".ident \"tbegen-build torch=" TBEGEN_TORCH " sanitize=" TBEGEN_SANITIZE "\"");
