- id: halfconv-lint
  name: halfconv lint
  description: Finds uncoalesced accesses, and the hazards of hand-written half code.
  entry: halfconv lint
  language: python
  files: \.(cu|cuh|cl)$
- id: halfconv-fresh
  name: halfconv fresh
  description: Tests that each committed output is what its source and plan give.
  entry: halfconv fresh
  language: python
  files: \.(cu|cuh|cl|c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|json|toml)$
  pass_filenames: false
