"""The constants that tune scheduling. Lua reads them as the module `tuning`.

docs/simulation.md says what each is worth when it is halved and doubled.
"""

# The cost of a route

# A prefill that a cache saves is worth this many times its time in waiting, since it also spares
# the requests behind it, and evicts nothing. On a mixed backend a crowd slows the streams too.
PREFILLER_AFFINITY = 12
MIXED_AFFINITY = 4
# The part of a prefill's time that counts for each stream that it pauses.
PAUSE_WEIGHT = 0.5
# The backends of a pool that are looked at first.
SHORTLIST = 8

# Room

# An engine gets a backlog of this many of its steps, so that little of its time goes to starting
# them. More would only make an urgent request wait inside it.
LEAD_STEPS = 48
# The rest of an engine's KV memory is for answers to grow into.
USABLE_MEMORY = 0.88
# The part of it that we always use, even if other programs fill it.
LEAST_MEMORY = 0.02

# The order of the queue

# A request gives way to later ones for this many times its prefill, which shortens the mean wait.
SIZE_WEIGHT = 6
# One that is late anyway also gives way for this part of the longest that any may.
LATE_DELAY = 1 / 3
# The newest go first once this share of a tenant's requests has lately been lost to waiting.
LOST_SHARE = 0.05

# The prefix index

# A prefix with this many holders counts as cached everywhere, so that its chats spread out.
MAX_HOLDERS = 4
# The spill pressure that each new branch adds to a prefix, so that a popular one gets more holders.
FORK_PRESSURE = 0.25
# A holder is forgotten once it has been sent this many times its memory. Too late costs little.
CAPACITY_MARGIN = 2
# The chance that it still has the prefix after it has been sent its memory once.
CHANCE_WITHIN_MARGIN = 0.25
# The tokens in a memory that has no metrics.
UNKNOWN_CAPACITY = 2_000_000

# Learning

# Before this many samples, nothing is held for a backlog.
MIN_SAMPLES = 8
# A sample counts as at most this many times slower or faster than was predicted.
OUTLIER_FACTOR = 3
# The samples that the usual shape of a curve is worth. It decides where prompts are all alike.
CURVE_PRIOR_SAMPLES = 0.5
# A model's samples and traffic fade to about a third in this time.
FADING_SECONDS = 60
# The samples that it is worth to believe an engine as fast as the others.
ENGINE_PRIOR_SAMPLES = 2
# An engine's own samples fade with each reading of its metrics, to about a tenth in 30 s.
KEPT_PER_READING = 0.87
# An engine within this factor of the usual speed counts as usual, so that noise moves no request.
SPEED_NOISE = 1.5
