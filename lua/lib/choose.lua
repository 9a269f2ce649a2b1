-- Finds the lowest score, with rotating ties. The cost does not grow with the size of a pool.
-- A field is who may take a leg: the members of `pools`, less the addresses in `shunned`.
--include lib/fleet/pool
--include lib/fleet/stats

local MAX_SKIPPED_TURNS = 32

-- Returns {pools, shunned, score: the lowest, leaders: some that have it}, or nil if it is empty.
local function field_of(pools, shunned)
  local field = { pools = pools, shunned = set_of(shunned), score = math.huge }
  for _, pool in ipairs(pools) do
    local best = redis.call('ZRANGE', pool, '0', whole(#shunned + 1), 'WITHSCORES')
    for i = 1, #best, 2 do
      local score = not field.shunned[best[i]] and tonumber(best[i + 1])
      if score and score < field.score then
        field.score, field.score_text, field.leaders = score, best[i + 1], {}
      end
      if score == field.score then
        field.leaders[#field.leaders + 1] = best[i]
      end
    end
  end
  return field.leaders and field
end

local function score_in(pools, address)
  for _, pool in ipairs(pools) do
    local score = redis.call('ZSCORE', pool, address)
    if score then
      return tonumber(score)
    end
  end
end

-- The members at the lowest score, as ranks: the first, how many are usable, and those to step over.
local function tie_in(pool, field)
  local score = field.score_text
  local tie = { pool = pool, first = 0, size = redis.call('ZCOUNT', pool, score, score), gaps = {} }
  if next(field.shunned) then
    tie.first = redis.call('ZCOUNT', pool, '-inf', '(' .. score)
  end
  for address in pairs(field.shunned) do
    if score_in({ pool }, address) == field.score then
      tie.gaps[#tie.gaps + 1] = redis.call('ZRANK', pool, address)
    end
  end
  table.sort(tie.gaps)
  tie.size = tie.size - #tie.gaps
  return tie
end

local function member_of(ties, index)
  for _, tie in ipairs(ties) do
    if index < tie.size then
      local rank = tie.first + index
      for _, gap in ipairs(tie.gaps) do
        rank = gap <= rank and rank + 1 or rank
      end
      return redis.call('ZRANGE', tie.pool, whole(rank), whole(rank))[1]
    end
    index = index - tie.size
  end
end

-- Each pool takes turns by its own counter. A shared one would always pair the same backends.
-- A backend that weighs less than the `heaviest` sits rounds out, or an idle canary would get a
-- full share.
local function least_loaded(field, heaviest)
  if #field.leaders == 1 then
    return field.leaders[1]
  end
  local ties, tied, address = {}, 0, nil
  for i, pool in ipairs(field.pools) do
    ties[i] = tie_in(pool, field)
    tied = tied + ties[i].size
  end
  for _ = 0, MAX_SKIPPED_TURNS do
    local turn = redis.call('HINCRBY', key('turns'), field.pools[1], '1')
    address = member_of(ties, turn % tied)
    local round = math.floor(turn / tied)
    local share = heaviest and standing_of(address).weight / heaviest or 1
    if math.floor((round + 1) * share) > math.floor(round * share) then
      break
    end
  end
  return address
end
