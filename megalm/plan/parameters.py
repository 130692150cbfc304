"""How many parameters a model has, and where. Every config here must be resolved."""

from megalm.config import Layout, ModelConfig, spec_of


def parameter_count(config: ModelConfig) -> int:
    """Tied ones once, and without padding."""
    parts = (spec := spec_of(config)).parameters(config.vocabulary)
    count = parts.first + config.layer_parameters * config.layers + parts.last
    return count.total + spec.unreplicated_parameters(1)


def active_parameter_count(config: ModelConfig) -> int:
    """Without the experts that a token does not go to."""
    idle = config.experts.count - config.experts.active if config.experts else 0
    return parameter_count(config) - config.layers * idle * config.expert_weights


def held_by_rank(config: ModelConfig, layout: Layout, pipeline_rank: int) -> int:
    """With padding and tied copies, but without the unreplicated parameters."""
    parts = spec_of(config).parameters(config.stored_vocabulary(layout.tensor))
    count = config.layer_parameters * sum(layout.stage_layers[pipeline_rank :: layout.pipeline])
    if pipeline_rank == 0:
        count += parts.first
    if pipeline_rank == layout.pipeline - 1:
        count += parts.last + parts.tied * (layout.pipeline > 1)
    experts = experts_held_by_rank(config, layout, pipeline_rank)
    return count.split // layout.tensor + count.whole + experts


def experts_held_by_rank(config: ModelConfig, layout: Layout, pipeline_rank: int) -> int:
    """The part of `held_by_rank` whose optimizer state only `layout.expert_data` ranks share."""
    layers = sum(layout.stage_layers[pipeline_rank :: layout.pipeline])
    return config.layer_parameters.experts * layers // (layout.tensor * layout.expert)
