-- Least load, with rotating ties. The cost does not grow with the size of a pool.
-- `shunned` is a list of addresses that must not be chosen.
--include call

-- The lowest score among the members that are not shunned, or nil.
local function lowest_score(pool, shunned)
  local best, is_shunned = redis.call('ZRANGE', pool, 0, #shunned, 'WITHSCORES'), set_of(shunned)
  for i = 1, #best, 2 do
    if not is_shunned[best[i]] then
      return best[i + 1]
    end
  end
end

-- The members at `score`, as ranks: the first, how many are usable, and those to step over.
local function tie_at(pool, score, shunned)
  local tie = { pool = pool, first = 0, size = redis.call('ZCOUNT', pool, score, score), gaps = {} }
  if #shunned > 0 then
    tie.first = redis.call('ZCOUNT', pool, '-inf', '(' .. score)
  end
  for address in pairs(set_of(shunned)) do
    if tonumber(redis.call('ZSCORE', pool, address)) == tonumber(score) then
      tie.gaps[#tie.gaps + 1] = redis.call('ZRANK', pool, address)
    end
  end
  table.sort(tie.gaps)
  tie.size = tie.size - #tie.gaps
  return tie
end

local function member_of(tie, index)
  local rank = tie.first + index
  for _, gap in ipairs(tie.gaps) do
    rank = gap <= rank and rank + 1 or rank
  end
  return redis.call('ZRANGE', tie.pool, rank, rank)[1]
end

-- Each leg takes turns by its own counter. A shared one would always pair the same backends.
local function least_loaded(pools, shunned, leg)
  local lowest, ties, tied = math.huge, {}, 0
  for _, pool in ipairs(pools) do
    local score = lowest_score(pool, shunned)
    if score and tonumber(score) < lowest then
      lowest, ties, tied = tonumber(score), {}, 0
    end
    if score and tonumber(score) == lowest then
      ties[#ties + 1] = tie_at(pool, score, shunned)
      tied = tied + ties[#ties].size
    end
  end
  local turn = tied > 1 and redis.call('HINCRBY', key('turns'), leg, 1) % tied or 0
  for _, tie in ipairs(ties) do
    if turn < tie.size then
      return member_of(tie, turn)
    end
    turn = turn - tie.size
  end
end
