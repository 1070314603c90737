from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, print_blob=True)
settings.load_profile("seeded")
