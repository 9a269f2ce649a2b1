-- Each pool is a sorted set of its backends by their pool_score. A full one stays in it.
--include lib/config
--include lib/scheduling/score

local function pool_key(role, model, group)
  return key('pool', role .. (group and cjson.encode(group) or '') .. (model and ':' .. model or ''))
end

-- The pools that a serving backend would be in under this role, and with `group` if it is given.
local function pool_keys(role, models, group, keys)
  keys[#keys + 1] = pool_key(role, nil, group)
  for _, model in ipairs(models) do
    keys[#keys + 1] = pool_key(role, model, group)
  end
  return keys
end

local function pool_keys_as(role, backend)
  if backend.state ~= 'serving' then
    return {}
  end
  local keys = pool_keys(role, backend.models, nil, {})
  local is_paired = config.pair_by_group and role ~= 'mixed'
  return is_paired and pool_keys(role, backend.models, backend.group, keys) or keys
end

local function score_text(its_score)
  return its_score % 1 == 0 and whole(its_score) or its_score
end

-- These two take a backend's stats.
local function score_in_pools(backend)
  local its_score = score_text(pool_score(backend, config))
  for _, pool in ipairs(backend.pool_keys) do
    redis.call('ZADD', pool, its_score, backend.address)
  end
end

local function leave_pools(backend)
  for _, pool in ipairs(backend.pool_keys) do
    redis.call('ZREM', pool, backend.address)
  end
end
