"""How often the default rules stop a healthy run, and how often they miss a collapsing one."""
