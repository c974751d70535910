# Generated from src/gpuherd/vendors/registry.py by `make generate`.
gpuResource: 'gpu\.intel\.com/(i915|xe)|nvidia\.com/(gpu|mig-.+?)(\.shared)?|amd\.com/(gpu|[a-z]px_nps\d)'
resourceDomain: 'gpu[.]intel[.]com|nvidia[.]com|amd[.]com'
