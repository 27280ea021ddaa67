"""How often the default rules stop a run that ends well, and how often they miss a lost one."""
