"""Every number that a verdict depends on, each with its reason. Those marked * are the defaults of
the rules' settings."""

# Spread, which is 0 at one point and 1 with no shared mean.

ROUNDING_SPREAD = 1e-13
"""Below this the rows differ by float32's rounding alone, so no growth is real."""
POINT_SPREAD = 1e-7
"""In effect one point. Only a network that scales its blocks by almost zero starts below it."""
SPREAD_FLOOR = 0.001
"""* Nearly one point. Half precision can hardly tell such rows apart."""
SMALL_SPREAD = 0.1
"""Below this the rows are mostly their mean, as an untrained network's are."""
WIDE_SPREAD = 0.75
"""No untrained ReLU network reaches this, even once BatchNorm's statistics have caught up."""
SPREAD_LEFT = 0.5
"""* Below this share of its reference, spread has collapsed. Healthy runs vary by a quarter."""
SIZE_LEFT = 0.33
"""The same for the embeddings' size, which weight decay alone can halve, and for the share of
rows that are not zero."""
WEAK_EVIDENCE = 0.1
"""The factor on those two shares for a change that the loss can undo, or may ask for."""
LATENT_FLOOR = 0.3
"""A VAE's means that are this small beside its unit prior carry under 0.05 nats."""

# The centred effective rank.

RANK_FLOOR = 2.25
"""* About two directions. Runs whose loss never prevented collapse end from 1 to 2."""
LOW_RANK = 3.4
"""Few healthy runs stay below this. It moves with the floor that a rule is given."""
FEW_DIRECTIONS = 5.0
"""Enough for a small task: the lowest healthy runs settle near it."""
HIGH_RANK = 25.0
"""Twenty directions tell thousands of samples apart, so retrieval cannot see a fall above this."""
RANK_LEFT = 0.33
"""* Below this share of its reference, rank has collapsed. Healthy runs lose up to a half."""
LOW_RANKME = 10.0
"""A healthy layer of low effective rank keeps a tail of small directions, which RankMe counts."""

# Active dimensions.

UNUSED_SHARE = 0.1
"""* Sound encoders leave up to 2% of their directions unused, and partly collapsed ones 14%."""
DIRECTIONS_IN_A_SAMPLE = 0.75
"""N samples show this share of N directions reliably. Further singular values shrink by chance."""
NEARLY_DEAD = 1.25
"""The directions that a ReLU layer loses for each dead unit, since others then hardly ever fire."""
NORMALISED_AWAY = 2
"""LayerNorm removes one direction, and scaling to unit length can remove another."""

# Quality, as a share of the way from chance to perfect.

QUALITY_LOST = 0.25
"""* The drop that stops a run. Good fine-tunes dip by less, and failed ones by far more."""
CEILING = 0.9
"""Above this a share counts as complete. Retrieval that high can stay flat through a collapse."""
HEAD_CEILING = 0.99
"""The same for the share of zero rows before a head, which may take zero for the common class."""
STANDARD_ERRORS = 2.0
"""A smaller change in quality may be sampling noise."""
VIEWS_APART = 0.7
"""* The distance between views, as a share of that between samples, at which they are lost."""

# Weights.

TRAINED_WEIGHTS = 1.15
"""`weight_spike` is within 3% of 1 for random matrices, and 1.4 or more in pretrained encoders."""

# Rows.

MIN_SAMPLES = 32
"""Fewer rows cannot show a rank."""
REPEATED_SHARE = 0.2
"""* The share of zero or coinciding rows that chance and rounding do not explain."""
FEW_CODES = 16
"""A quantiser that uses fewer of its codes has collapsed, however evenly it uses them."""

# Parts of the rows.

CLUMP_SHARE = 0.09
"""A tenth of the rows, less sampling noise. Near-duplicates make up far less."""
PART_LEFT = 0.1
"""A group with this share of the others' spread or rank has collapsed, and so have tokens that
keep this share of their differences. Groups of one topic keep a third or more."""

# Changes, and time.

WARNING_SHARE = 0.75
"""A warning comes at this share of the loss that would stop the run."""
LARGE_CHANGE = 1.25
"""A ratio between checks that only training explains."""
CLIMB, RECENT = 1.1, 10
"""A measure is climbing while it is this many times its lowest value in so many checks."""
PATIENCE = 3
"""* The checks in a row that make a value more than a spike, whether it is a best or a bad one."""
WARMUP = 5
"""* The checks in which a network leaves its untrained state, if its learning rate is constant."""
STEPS_APART = 20
"""Closer checks in one epoch count as one, so that frequent ones do not shorten the warm-up."""
