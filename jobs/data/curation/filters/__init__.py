"""The built-in curation filters. Each module here is found and registers itself (`jobs.contract.filters`).

Whatever reads settings imports these modules, also where numpy isn't installed. So at its top a module
imports only the standard library and `jobs.contract`, and its builder imports the rest.
"""
